"""Times a staged session without its transfers, and those apart."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch

from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.devices.gpu import GpuClock
from stridewise.runtime_bench.devices.staged import StagedSession


class StagedClock(GpuClock[StagedSession]):
    runs_torch = False

    def resident(self, position: int, tensor: torch.Tensor) -> Any:
        return self.session.resident(position, tensor)

    def call_on(self, residents: Sequence[Any]) -> Call:
        return cast(Call, self.session.call_on(residents))

    def transfer(self, inputs: Sequence[torch.Tensor]) -> Call:
        return partial(self.session.move, inputs, self._outputs)

    def is_one_launch(self) -> bool:
        """A capture would take another process, to tell apart only the launch's latency."""
        return len(self.manifest.dispatches) == 1
