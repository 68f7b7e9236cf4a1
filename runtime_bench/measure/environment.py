"""Describes the machine and the software that a profile was taken with."""

import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata

import torch

import stridewise
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.runtime_bench.profiles.results import Environment

_ON_A_GPU = (
    "data stays on the device, inputs rotate past its L2 cache, and each call waits for "
    "completion; kernels are timed by the device's clock"
)


def describe_environment(
    device: str,
    target: str,
    flags: Sequence[str],
    effort: Effort,
    options: Sequence[str] = (),
    simulated: bool = False,
) -> Environment:
    timing = str(effort) if target.startswith("cpu") else f"{effort}; {_ON_A_GPU}"
    return Environment(
        device=device,
        target=target,
        threads=torch.get_num_threads(),
        versions={
            "stridewise": stridewise.__version__,
            "iree": metadata.version("iree-base-runtime"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        flags=tuple(flags),
        timing_method="simulated, not timed" if simulated else timing,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        options=tuple(options),
        simulated=simulated,
    )
