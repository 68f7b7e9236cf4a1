"""Times a staged session without its transfers, and those apart."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.devices.gpu.device import GpuClock
from stridewise.runtime_bench.devices.gpu.staged import StagedSession


class StagedClock(GpuClock[StagedSession]):
    runs_torch = False

    def resident(self, position: int, tensor: torch.Tensor) -> Any:
        return self.session.resident(position, tensor)

    def call_on(self, residents: Sequence[Any]) -> Call:
        return cast(Call, self.session.call_on(residents))

    def peer_device(self) -> torch.device:
        """torch has no tensors on this device, but may reach the same GPU by CUDA, ROCm or MPS."""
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
        """A capture would take another process, to tell apart only the launch's latency."""
        return len(self.manifest.dispatches) == 1
