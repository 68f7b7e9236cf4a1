"""The loaded binary that all reorders of one kind share."""

import ctypes
import functools
import threading
from collections.abc import Sequence

import torch

from stridewise.forks import released_by_fork
from stridewise.passes.reordering import Reordering, Shape, sizes_for
from stridewise.runtime_bench.devices.cpu_session import CpuSession
from stridewise.runtime_bench.devices.direct import DirectLaunches
from stridewise.runtime_bench.devices.registry import device_for, find_target
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.runtime.arguments import is_at_hand

_opening = released_by_fork(threading.Lock())


class Reorderer:
    """Its tensors are the values and the batch's offsets, then any offsets before and after."""

    def __init__(self, kind: Reordering, session: Session, dtypes: tuple[torch.dtype, ...]) -> None:
        self.kind, self.session, self.dtypes = kind, session, dtypes
        self._target, self._place = session.manifest.target, session.torch_device
        # It outlives the mode of this call, and a session may copy into it.
        with torch.inference_mode(False):
            self._faults = torch.empty(1, dtype=torch.int32, device=self._place)

    def move(self, shape: Shape, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """None if the offsets are at fault."""
        values, requests, *offsets = map(self._placed, tensors, self.dtypes)
        inputs = [*offsets[:1], values, *offsets[1:], requests]
        results, session = values.new_empty(shape.results), self.session
        with session.lock:
            session.require_open()
            session.sizes = sizes_for(self.kind, shape, self._target)
            session.run(inputs, (results, self._faults))
            return None if self._faults.item() else results.to(tensors[0].device)

    def _placed(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if tensor.dtype is dtype and tensor.is_contiguous() and is_at_hand(tensor, self._place):
            return tensor
        if dtype.itemsize < tensor.itemsize:
            # Narrowing must not bring an offset that is out of range back into it.
            tensor = tensor.clamp(-1, torch.iinfo(dtype).max)
        return torch.empty(tensor.shape, dtype=dtype, device=self._place).copy_(tensor.detach())


class DirectReorderer(Reorderer):
    def __init__(self, kind: Reordering, session: CpuSession, dtypes: tuple[torch.dtype, ...]):
        super().__init__(kind, session, dtypes)
        self._prepare = session.team.prepare
        self._flag = ctypes.c_int32.from_address(self._faults.data_ptr())
        single = Shape(1, 1, 1, False, 1, 1)
        tensors = [torch.arange(2, dtype=dtype, device="cpu") for dtype in dtypes]
        entries = session.team.entry_points(lambda: Reorderer.move(self, single, tensors), 2)
        bindings = len(dtypes), len(dtypes) + 2
        self._launches = DirectLaunches(entries, bindings, len(session.sizes))

    def run(self, shape: Shape, values: torch.Tensor, *addresses: int) -> torch.Tensor | None:
        """On tensors that are at hand. `addresses` are the offsets', with the batch's last."""
        results, session, flag = values.new_empty(shape.results), self.session, self._flag
        sizes = sizes_for(self.kind, shape, self._target)
        ends = ctypes.addressof(flag), values.data_ptr(), results.data_ptr()
        with session.lock:
            session.require_open()
            self._prepare()
            flag.value = 0
            self._launches.run(sizes.workgroups, *addresses, *ends, *sizes)
            return None if flag.value else results

    def move(self, shape: Shape, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        values, requests, *offsets = map(self._placed, tensors, self.dtypes)
        results = self.run(shape, values, *[each.data_ptr() for each in (*offsets, requests)])
        return results if results is None or tensors[0].is_cpu else results.to(tensors[0].device)


@functools.cache
def reorderer(
    device: str, optimized: bool, values: torch.dtype, *offsets: torch.dtype
) -> Reorderer:
    from stridewise.passes.compiler.reorders import compile_reordering

    index_types = [torch.promote_types(*offsets)] * 2 if offsets else []
    kind = Reordering(values.itemsize, index_types[0].itemsize if offsets else None, optimized)
    target, dtypes = find_target(None, device), (values, torch.int32, *index_types)
    with _opening:
        session = device_for(target, device).open(compile_reordering(kind, target))
    if isinstance(session, CpuSession) and session.team.mode != "iree":
        return DirectReorderer(kind, session, dtypes)
    return Reorderer(kind, session, dtypes)
