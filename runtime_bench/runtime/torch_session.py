"""A binary on a CUDA or HIP device, working in torch's own memory."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch._C._autograd import DeviceType

from stridewise.errors import DeviceError
from stridewise.passes.artifact import Artifact
from stridewise.passes.signatures.tensors import empty
from stridewise.runtime_bench.runtime.borrowing import borrow
from stridewise.runtime_bench.runtime.gpu import Gpu
from stridewise.runtime_bench.runtime.gpu_session import Call, GpuSession

_TRACE_MARGIN_SECONDS = 0.002


class TorchGpuSession(GpuSession):
    """IREE has a stream of its own. A call waits for torch's, then for IREE's, so the two agree."""

    def __init__(self, artifact: Artifact, gpu: Gpu) -> None:
        self.gpu = gpu
        with self._after_torch():
            super().__init__(artifact.manifest, gpu)
            self._load(artifact.binary)
            nbytes = max(artifact.manifest.arena_bytes, 1)
            self._arena_memory = torch.empty(nbytes, dtype=torch.uint8, device=gpu.torch_device)
            self._arena = borrow(self._device, self._arena_memory)
            # Work on this stream may still be using the memory that torch has just handed out.
            torch.cuda.current_stream().synchronize()

    @contextmanager
    def _after_torch(self) -> Iterator[None]:
        """Waiting also makes the device's context current on this thread, as IREE needs."""
        with torch.cuda.device(self.gpu.torch_device.index):
            torch.cuda.current_stream().synchronize()
            yield

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        with self._after_torch():
            self._invoke(self._borrow((*inputs, *outputs)))

    def resident(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        spec = self.manifest.interface.inputs[position]
        return empty(spec, self.torch_device).copy_(tensor.detach())

    def call_on(self, residents: Sequence[torch.Tensor]) -> Call:
        outputs = self._bound_outputs
        return lambda: self.run(residents, outputs)

    @cached_property
    def _bound_outputs(self) -> list[torch.Tensor]:
        """Shared by bound calls, as torch's allocator would give them all the same block."""
        return self._outputs(self.torch_device)

    def transfer(self, inputs: Sequence[torch.Tensor]) -> Call:
        there = [(self.resident(at, tensor), tensor.cpu()) for at, tensor in enumerate(inputs)]
        moves = [*there, *zip(self._outputs("cpu"), self._outputs(self.torch_device))]

        def call() -> None:
            for destination, source in moves:
                destination.copy_(source)
            torch.cuda.synchronize(self.torch_device)

        return call

    def time_kernels(self, inputs: Sequence[torch.Tensor], calls: int) -> list[list[float]]:
        launches = trace_device(self.rotating(lambda: self.bind(inputs)), calls)
        return self._deal(launches, calls)

    def _borrow(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [borrow(self._device, tensor) for tensor in tensors if tensor.numel()]

    def _outputs(self, device: torch.device | str) -> list[torch.Tensor]:
        return [empty(spec, device) for spec in self.manifest.interface.outputs]


def trace_device(call: Call, calls: int) -> list[tuple[str, float]]:
    """The name and microseconds of all that ran on the GPU, in order, whoever launched it."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        # The profiler drops launches that its clock puts just outside the window.
        time.sleep(_TRACE_MARGIN_SECONDS)
        for _ in range(calls):
            call()
        time.sleep(_TRACE_MARGIN_SECONDS)
    events = [e for e in profiler.events() or () if e.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in events]


def device_microseconds(call: Call, calls: int) -> float:
    """Of one call, all kernels together: the median of each, or its mean if it runs repeatedly."""
    by_name = defaultdict(list)
    for name, microseconds in trace_device(call, calls):
        by_name[name].append(microseconds)
    if not by_name:
        raise DeviceError("torch.profiler saw nothing run on the GPU")
    return sum(
        statistics.median(times) if len(times) <= calls else sum(times) / calls
        for times in by_name.values()
    )
