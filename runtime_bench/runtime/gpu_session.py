"""What sessions on a GPU have in common."""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stridewise.errors import DeviceError
from stridewise.passes.artifact import SHARED_MEMORY_BYTES, WORKGROUP_SIZE, Manifest, plain_symbol
from stridewise.runtime_bench.runtime.gpu import Gpu
from stridewise.runtime_bench.runtime.session import IreeSession, by_dispatch

Call = Callable[[], object]

_MOST_COPIES = 256


class GpuSession(IreeSession):
    def __init__(self, manifest: Manifest, gpu: Gpu) -> None:
        _check_resources(manifest, gpu)
        self.gpu, self.torch_device = gpu, gpu.torch_device
        # While one of Mesa's software devices is open, a thread of each of its queues spins.
        super().__init__(manifest, gpu.uri, keep_device_open=not gpu.software)

    @property
    def device_name(self) -> str:
        return self.gpu.name

    @abstractmethod
    def resident(self, position: int, tensor: torch.Tensor) -> Any:
        """A copy of one input that stays on the device."""

    @abstractmethod
    def call_on(self, residents: Sequence[Any]) -> Call:
        """It waits for completion."""

    def bind(self, inputs: Sequence[torch.Tensor]) -> Call:
        return self.call_on([self.resident(*each) for each in enumerate(inputs)])

    @abstractmethod
    def transfer(self, inputs: Sequence[torch.Tensor]) -> Call:
        """A call that only moves arguments from the host, and results back."""

    def rotating(self, bind: Callable[[], Call]) -> Call:
        """Takes turns among enough bound calls that none finds its inputs in the L2 cache."""
        nbytes = sum(spec.nbytes for spec in self.manifest.interface.inputs)
        wanted = 1 + -(-self.gpu.cache_bytes // max(nbytes, 1))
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


def _check_resources(manifest: Manifest, gpu: Gpu) -> None:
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
