"""Loads and runs the one binary that all reorders of the same kind share."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from functools import partial

import torch

from stridewise.forks import released_by_fork
from stridewise.passes.signatures.reorder import Reordering, Shape
from stridewise.runtime_bench.devices.cpu.session import CpuSession
from stridewise.runtime_bench.devices.registry import device_for, find_target
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.runtime.arguments import is_usable_on

# Returns the value of each of the binary's dynamic sizes.
_Sizing = Callable[[Shape], tuple[int, ...]]
_opening = released_by_fork(threading.Lock())


class Reorderer:
    """Runs a reorder binary through a session, on any device.

    Its tensors are the values, the batch offsets, and then any offsets before and after the
    reorder.
    """

    def __init__(
        self, session: Session, sizes_of: _Sizing, dtypes: tuple[torch.dtype, ...]
    ) -> None:
        self.session, self.dtypes = session, dtypes
        self._sizes_of, self._place = sizes_of, session.torch_device
        # The flag outlives the caller's inference mode, and a session may copy into it.
        with torch.inference_mode(False):
            self._faults = torch.empty(1, dtype=torch.int32, device=self._place)

    def move(self, shape: Shape, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Return the reordered values, or None if the kernel found the offsets invalid."""
        values, requests, *offsets = map(self._placed, tensors, self.dtypes)
        inputs = [*offsets[:1], values, *offsets[1:], requests]
        results, session = values.new_empty(shape.results), self.session
        with session.lock:
            session.require_open()
            session.resize(self._sizes_of(shape), 0)
            session.run(inputs, (results, self._faults))
            return None if self._faults.item() else results.to(tensors[0].device)

    def _placed(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if tensor.dtype is dtype and tensor.is_contiguous() and is_usable_on(tensor, self._place):
            return tensor
        if dtype.itemsize < tensor.itemsize:
            # Narrowing must not bring an offset that is out of range back into it.
            tensor = tensor.clamp(-1, torch.iinfo(dtype).max)
        return torch.empty(tensor.shape, dtype=dtype, device=self._place).copy_(tensor.detach())


class DirectReorderer(Reorderer):
    """Launches CPU kernels without IREE's VM, which saves most of the time of a small call."""

    def __init__(self, session: CpuSession, sizes_of: _Sizing, dtypes: tuple[torch.dtype, ...]):
        super().__init__(session, sizes_of, dtypes)
        self._flag_at = self._faults.data_ptr()
        self._flag = ctypes.c_int32.from_address(self._flag_at)
        tensors = [torch.arange(2, dtype=dtype, device="cpu") for dtype in dtypes]
        smallest = partial(Reorderer.move, self, Shape(1, 1, 1, False, 1, 1), tensors)
        self._prepare, self._launch = session.pool.prepare, session.launcher(smallest)

    def run(self, shape: Shape, values: torch.Tensor, *inputs: int) -> torch.Tensor | None:
        """Reorder aligned, dense tensors. `inputs` are their addresses, in the binary's order."""
        results, session, flag = values.new_empty(shape.results), self.session, self._flag
        with session.lock:
            session.require_open()
            self._prepare()
            self._launch((*inputs, results.data_ptr(), self._flag_at, *self._sizes_of(shape)))
            return None if flag.value else results

    def move(self, shape: Shape, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        values, requests, *offsets = map(self._placed, tensors, self.dtypes)
        inputs = *offsets[:1], values, *offsets[1:], requests
        results = self.run(shape, values, *[each.data_ptr() for each in inputs])
        return results if results is None or tensors[0].is_cpu else results.to(tensors[0].device)


@functools.cache
def reorderer(
    device: str, optimized: bool, values: torch.dtype, *offsets: torch.dtype
) -> Reorderer:
    """Return the reorderer for a device and dtypes, compiling and loading it on first use."""
    from stridewise.passes.compiler.reorders import compile_reordering
    from stridewise.passes.kernels.ragged.problem import symbol_values

    index_types = [torch.promote_types(*offsets)] * 2 if offsets else []
    kind = Reordering(values.itemsize, index_types[0].itemsize if offsets else 0, optimized)
    target, dtypes = find_target(None, device), (values, torch.int32, *index_types)
    with _opening:
        artifact, generator = compile_reordering(kind, target)
        session = device_for(target, device).open(artifact)

    def sizes_of(shape: Shape) -> tuple[int, ...]:
        return symbol_values(shape, generator.work_split(kind, shape))

    if isinstance(session, CpuSession) and session.pool.mode != "iree":
        return DirectReorderer(session, sizes_of, dtypes)
    return Reorderer(session, sizes_of, dtypes)
