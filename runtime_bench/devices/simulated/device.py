"""Presents the simulated GPU as a `Device`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_uint64, c_void_p
from typing import Any

import torch

from stridewise.core.artifact import Artifact
from stridewise.core.targets import GpuTarget
from stridewise.errors import InvalidValueError
from stridewise.passes.targets.cuda.targets import cuda_target
from stridewise.runtime_bench.devices.base import DeviceInfo
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.cuda.device import CudaDevice
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.simulated.session import SimulatedSession, simulated_session
from stridewise.runtime_bench.devices.simulated.simulated_gpu import SIMULATED
from stridewise.runtime_bench.devices.streams import Streams

# The architecture to simulate when no target names one.
_USUAL_ARCH = "sm_90"


class SimulatedDevice(CudaDevice):
    """The simulated GPU, which verifies CUDA kernels and counts their work but never times."""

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
        name = f"simulated {_USUAL_ARCH}, or the target's GPU: verifies, never times"
        return [DeviceInfo(self.uri, name)]


class SimulatedStreams(Streams):
    """The streams of a session's mock driver. Delayed streams interleave, a step at a time."""

    def __init__(self, session: SimulatedSession) -> None:
        self._session = session

    @contextmanager
    def delayed(self) -> Iterator[None]:
        self._session.stream = self._session.mock.held_stream()
        try:
            yield
        finally:
            self._session.stream = 0

    def synchronize(self) -> None:
        with self._session.reporting(self._session.manifest.name):
            self._session.mock.synchronize(*self._session.mock.held)

    def capture(self, call: Callable[[], object]) -> Callable[[], None]:
        driver = self._session.driver
        with self.delayed():
            driver.call("cuStreamBeginCapture", stream := c_void_p(self._session.stream), 0)
            try:
                call()
            finally:
                driver.call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
        executable = driver.made("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        return lambda: driver.call("cuGraphLaunch", executable, stream)
