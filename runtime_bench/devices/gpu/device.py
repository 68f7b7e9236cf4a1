"""The base classes of GPU devices and of their clocks."""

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
    """A device that finds a GPU, and checks that a binary can run on it."""

    @abstractmethod
    def find(self) -> Gpu:
        """Return the GPU that the URI names. Raises `DeviceError` if it is absent."""

    def mismatch(self, wanted: GpuTarget, present: GpuTarget) -> str | None:
        """Return why the `present` GPU cannot run a binary for `wanted`, or None if it can.

        Shared memory is not compared here: what matters is how much each kernel uses.
        """
        return f"is {present.arch}" if present.arch != wanted.arch else None

    def gpu_for(self, target: Any) -> Gpu:
        """Return the GPU. Raises `DeviceError` if it is absent or cannot run `target`."""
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
    """Times calls on inputs that stay on the GPU, but not in its L2 cache."""

    session: Any
    # Mesa's software driver ends any loop after 65,535 iterations, silently.
    most_iterations = 60_000

    def timed_call(self, run: Callable[..., object], inputs: Sequence[torch.Tensor]) -> Call:
        """Return a call on resident inputs, so that its time leaves out the transfers."""
        with self.session.lock:
            return self.rotating(lambda: self.bind(inputs))

    def rotating(self, bind: Callable[[], Call]) -> Call:
        """Return a call that cycles through enough copies that none finds its inputs in L2."""
        nbytes = sum(spec.nbytes for spec in self.manifest.interface.inputs)
        wanted = 1 + -(-self.session.gpu.cache_bytes // max(nbytes, 1))
        # Each graph holds a whole model's intermediates, which flush the cache themselves.
        calls = [bind() for _ in range(min(wanted, 2 if self._streams else _MOST_COPIES))]
        for call in calls:
            call()
        turns = itertools.cycle(calls)
        return lambda: next(turns)()

    def _by_dispatch(self, launches: Sequence[tuple[str, float]], calls: int) -> list[list[float]]:
        """Group the times of the last `calls` calls by dispatch, dropping loading and warm-up."""
        names = [plain_symbol(dispatch.name) for dispatch in self.manifest.dispatches]
        wanted = Counter(names * calls)
        latest = []
        for name, microseconds in reversed(launches):
            if wanted[symbol := plain_symbol(name.removesuffix(".kd"))] > 0:
                wanted[symbol] -= 1
                latest.append((symbol, microseconds))
        return by_dispatch(names, latest[::-1])
