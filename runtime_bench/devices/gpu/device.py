"""What GPUs share: whether a binary can run on one, and how it is timed there."""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from stridewise.core.artifact import plain_symbol
from stridewise.core.targets import GpuTarget
from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices.base import Device
from stridewise.runtime_bench.devices.clock import Call, Clock
from stridewise.runtime_bench.devices.gpu.session import Gpu, require_match
from stridewise.runtime_bench.devices.session import Session, by_dispatch

_MOST_COPIES = 256


class GpuDevice(Device):
    @abstractmethod
    def find(self) -> Gpu:
        """Raises `DeviceError` if it is absent."""

    def mismatch(self, wanted: GpuTarget, present: GpuTarget) -> str | None:
        """Shared memory is not compared: what matters is how much each kernel uses."""
        return f"is {present.arch}" if present.arch != wanted.arch else None

    def gpu_for(self, target: Any) -> Gpu:
        try:
            gpu = self.find()
        except DeviceError as error:
            raise DeviceError(f"cannot run a binary for {target.name}: {error}") from None
        require_match(target, gpu, self.mismatch(target, gpu.target))
        return gpu

    def name_for(self, target: GpuTarget) -> str:
        return self.gpu_for(target).name

    def own_target(self) -> GpuTarget:
        return self.find().target

    def is_emulated(self) -> bool:
        return self.find().software

    def timing_method(self, effort: str) -> str:
        return (
            f"{effort}; data stays on the device, inputs rotate past its L2 cache, and each call "
            "waits for completion; kernels are timed by the device's clock"
        )


G = TypeVar("G", bound=Session)


class GpuClock(Clock[G]):
    session: Any
    # Mesa's software driver ends any loop after 65,535 turns, silently.
    most_turns = 60_000

    def timed_call(self, run: Callable[..., object], inputs: Sequence[torch.Tensor]) -> Call:
        """It leaves out the transfers."""
        with self.session.lock:
            return self.rotating(lambda: self.bind(inputs))

    def rotating(self, bind: Callable[[], Call]) -> Call:
        """Takes turns among enough bound calls that none finds its inputs in the L2 cache."""
        nbytes = sum(spec.nbytes for spec in self.manifest.interface.inputs)
        wanted = 1 + -(-self.session.gpu.cache_bytes // max(nbytes, 1))
        # Each graph holds a whole model's intermediates, which flush the cache themselves.
        calls = [bind() for _ in range(min(wanted, 2 if self._streams else _MOST_COPIES))]
        for call in calls:
            call()
        turns = itertools.cycle(calls)
        return lambda: next(turns)()

    def _deal(self, launches: Sequence[tuple[str, float]], calls: int) -> list[list[float]]:
        """Times by dispatch for the last `calls` calls, without those of loading or warming up."""
        names = [plain_symbol(dispatch.name) for dispatch in self.manifest.dispatches]
        wanted = Counter(names * calls)
        latest = []
        for name, microseconds in reversed(launches):
            if wanted[symbol := plain_symbol(name.removesuffix(".kd"))] > 0:
                wanted[symbol] -= 1
                latest.append((symbol, microseconds))
        return by_dispatch(names, latest[::-1])
