"""The simulated GPU as a device."""

from typing import Any

import torch

from stridewise.errors import InvalidValueError
from stridewise.passes.artifact import Artifact
from stridewise.passes.backends.cuda.targets import cuda_target
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.base import DeviceInfo
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.cuda import CudaDevice
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.simulated_gpu import SIMULATED
from stridewise.runtime_bench.devices.simulated_session import simulated_session
from stridewise.runtime_bench.devices.streams import SimulatedStreams, Streams

# What it is where no target says.
_USUAL_ARCH = "sm_90"


class SimulatedDevice(CudaDevice):
    schemes, simulated = (SIMULATED,), True

    def __init__(self, uri: str) -> None:
        if uri != SIMULATED:
            raise InvalidValueError(
                f"unknown device {uri!r}: use {SIMULATED}, which takes its architecture from "
                "the target"
            )
        super().__init__(uri)

    def name_for(self, target: GpuTarget) -> str:
        return f"simulated {target.arch}"

    def own_target(self) -> GpuTarget:
        return cuda_target(_USUAL_ARCH)

    def open(self, artifact: Artifact) -> Session:
        return simulated_session(artifact)

    def clock(self, session: Any) -> Clock[Any]:
        return Clock(session)

    def streams(self, session: Any) -> Streams:
        return SimulatedStreams(session)

    def is_emulated(self) -> bool:
        return True

    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    def timing_method(self, effort: str) -> str:
        return "simulated, not timed"

    def listed(self) -> list[DeviceInfo]:
        name = f"simulated {_USUAL_ARCH}, or the target's card: verifies, never times"
        return [DeviceInfo(self.uri, name)]
