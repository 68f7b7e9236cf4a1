"""The device and the clock for GPUs that torch cannot allocate on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from stridewise.core.artifact import Artifact
from stridewise.runtime_bench.devices.clock import Call, Clock
from stridewise.runtime_bench.devices.gpu.device import GpuClock, GpuDevice
from stridewise.runtime_bench.devices.gpu.staged import StagedSession


class StagedDevice(GpuDevice):
    """A GPU whose sessions copy host tensors through staging buffers."""

    def open(self, artifact: Artifact) -> StagedSession:
        return StagedSession(artifact, self.gpu_for(artifact.manifest.target))

    def clock(self, session: Any) -> Clock[Any]:
        return StagedClock(session)


class StagedClock(GpuClock[StagedSession]):
    """Times a `StagedSession` without its transfers, and the transfers separately."""

    runs_torch = False

    def resident(self, position: int, tensor: torch.Tensor) -> Any:
        return self.session.resident(position, tensor)

    def call_on(self, residents: Sequence[Any]) -> Call:
        return cast(Call, self.session.call_on(residents))

    def peer_device(self) -> torch.device:
        """Return torch's accelerator, which may be the same GPU by way of CUDA, ROCm or MPS."""
        found = torch.accelerator.current_accelerator(check_available=True)
        return found if found and not self.session.gpu.software else torch.device("cpu")

    def peer_call(self, bind: Callable[..., Call], inputs: Sequence[torch.Tensor]) -> Call:
        call = bind(*inputs)
        if all(tensor.is_cpu for tensor in inputs):
            return call
        return lambda: [step() for step in (call, torch.accelerator.synchronize)]

    def transfer(self, inputs: Sequence[torch.Tensor]) -> Call:
        return partial(self.session.move, inputs, self._outputs)

    def is_one_launch(self) -> bool:
        """Return whether the program has a single dispatch.

        Tracing it would take another process, only to separate out the launch latency.
        """
        return len(self.manifest.dispatches) == 1
