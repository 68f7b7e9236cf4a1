"""What GPUs share: whether a binary can run on one, and how it is timed there."""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from stridewise.errors import DeviceError
from stridewise.passes.artifact import SHARED_MEMORY_BYTES, WORKGROUP_SIZE, Manifest, plain_symbol
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.base import Device
from stridewise.runtime_bench.devices.clock import Call, Clock
from stridewise.runtime_bench.devices.session import IreeSession, Session, by_dispatch

_MOST_COPIES = 256


@dataclass(frozen=True)
class Gpu:
    uri: str
    name: str
    target: GpuTarget
    cache_bytes: int
    # Where torch keeps the tensors that a session takes.
    torch_device: torch.device
    # A driver that computes on the CPU.
    software: bool = False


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
        if reason := self.mismatch(target, gpu.target):
            raise DeviceError(
                f"this was compiled for {target.name}, but {gpu.name} {reason}. Compile it for "
                f"target {target.backend} on this machine."
            )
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


class GpuSession(IreeSession):
    def __init__(self, manifest: Manifest, gpu: Gpu, stream: int = 0) -> None:
        check_resources(manifest, gpu)
        self.gpu, self.torch_device = gpu, gpu.torch_device
        # While one of Mesa's software devices is open, a thread of each of its queues spins.
        super().__init__(manifest, gpu.uri, not gpu.software, stream)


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
        calls = [bind() for _ in range(min(wanted, _MOST_COPIES))]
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


def check_resources(manifest: Manifest, gpu: Gpu) -> None:
    """Vulkan does not check these, and exceeding them is undefined."""
    limits = {
        SHARED_MEMORY_BYTES: (gpu.target.shared_memory_bytes, "bytes of shared memory"),
        WORKGROUP_SIZE: (gpu.target.workgroup_threads, "threads in a workgroup"),
    }
    for dispatch, (key, (limit, unit)) in itertools.product(manifest.dispatches, limits.items()):
        if (needed := dispatch.resources.get(key, 0)) > limit:
            raise DeviceError(
                f"{dispatch.name} was compiled for {manifest.target.name} and needs {needed} "
                f"{unit}, but {gpu.name} has {limit}. Compile it for target {gpu.target.backend} "
                "on this machine."
            )
