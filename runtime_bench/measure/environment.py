"""Describes the machine and the software that a profile was taken with."""

import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata

import torch

import stridewise
from stridewise.runtime_bench.devices.base import Device
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.runtime_bench.profiles.results import Environment


def describe_environment(
    device: Device,
    name: str,
    target: str,
    flags: Sequence[str],
    effort: Effort,
    options: Sequence[str] = (),
) -> Environment:
    """Return a profile's record of the device, versions, flags and timing method, as of now."""
    return Environment(
        device=name,
        target=target,
        threads=torch.get_num_threads(),
        versions={
            "stridewise": stridewise.__version__,
            "iree": metadata.version("iree-base-runtime"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        flags=tuple(flags),
        timing_method=device.timing_method(str(effort)),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        options=tuple(options),
        simulated=device.simulated,
    )
