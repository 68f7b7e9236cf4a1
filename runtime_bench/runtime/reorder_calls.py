"""One call of a ragged reorder, on a session that all calls of its kind share."""

import functools
import threading
from typing import Any, NamedTuple

import torch

from stridewise.errors import DeviceError, InvalidValueError
from stridewise.forks import keep_to_one_thread_if_forked, released_by_fork
from stridewise.machine import require_memory
from stridewise.passes.reordering import Reordering, Shape, sizes_for
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.reorder import VALUE_TYPES
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype
from stridewise.runtime_bench.devices.registry import device_for, find_target
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.torch_gpu import uri_of
from stridewise.runtime_bench.runtime.arguments import is_at_hand, require_dense
from stridewise.runtime_bench.runtime.reorder_faults import find_fault

_VARIANTS = ("optimized", "baseline")
_VALUE_TYPES = frozenset(map(torch_dtype, VALUE_TYPES))
_OFFSET_TYPES = frozenset((torch.int32, torch.int64))

_opening = released_by_fork(threading.Lock())


def check_values(name: str, value: Any, dtypes: frozenset[torch.dtype] = _VALUE_TYPES) -> None:
    if require_dense(name, value).dtype not in dtypes:
        allowed = ", ".join(sorted(map(dtype_name, dtypes)))
        raise InvalidValueError(f"{name} must be one of {allowed}; got {dtype_name(value.dtype)}")
    if value.dim() != 1:
        raise InvalidValueError(f"{name} must have one axis, got shape {tuple(value.shape)}")


def check_offsets(name: str, value: Any) -> int:
    """Returns the number of segments between them."""
    check_values(name, value, _OFFSET_TYPES)
    if not (entries := value.numel()):
        raise InvalidValueError(f"{name} is empty, and must at least hold its leading zero")
    return int(entries - 1)


class Call(NamedTuple):
    shape: Shape
    values: torch.Tensor
    batch_offsets: torch.Tensor
    # Before and after the move. Lengths have none.
    offsets: tuple[torch.Tensor, ...] = ()

    def run(self, device: str | None, variant: str) -> torch.Tensor:
        shape, values, offsets = self.shape, self.values, self.offsets
        keep_to_one_thread_if_forked()
        optimized = fields.choice("variant", variant, _VARIANTS) == _VARIANTS[0]
        if not (shape.results and shape.values and shape.requests and shape.tables):
            # Drivers refuse empty buffers, and there is nothing to move.
            self._raise_any_fault()
            return values.new_zeros(shape.results)
        if shape.results > shape.values:
            self._require_room()
        kind, index_type, session, faults = _prepared(
            device or ("cpu" if values.is_cpu else uri_of(values.device)),
            optimized,
            values.itemsize,
            *(tensor.dtype for tensor in offsets),
        )
        place = session.torch_device
        inputs = [
            _placed(values, values.dtype, place),
            _placed(self._requests(), torch.int32, place),
        ]
        if index_type:
            before, after = (_placed(tensor, index_type, place) for tensor in offsets)
            inputs = [before, inputs[0], after, inputs[1]]
        results = torch.empty(shape.results, dtype=values.dtype, device=place)
        sizes = sizes_for(kind, shape, session.manifest.target)
        with session.lock:
            session.require_open()
            session.sizes = sizes
            session.run(inputs, (results, faults))
            faulty = faults.item()
        if faulty:
            self._raise_any_fault()
            raise DeviceError("the offsets changed while they were being read")
        return results if place == values.device else results.to(values.device)

    def _requests(self) -> torch.Tensor:
        """Narrowing must not bring an offset that is out of range back into it."""
        if self.shape.ads >= 2**31 - 1:
            raise InvalidValueError("num_ads_in_batch must be below 2^31 - 1")
        wide = self.batch_offsets.dtype == torch.int64
        return self.batch_offsets.clamp(-1, 2**31 - 1) if wide else self.batch_offsets

    def _require_room(self) -> None:
        try:
            require_memory(self.shape.results * self.values.itemsize, "the result")
        except ValueError:
            self._raise_any_fault()
            if self.values.is_cpu:
                raise

    def _raise_any_fault(self) -> None:
        if fault := find_fault(self.shape, self.batch_offsets, self.offsets):
            raise InvalidValueError(fault)


def _placed(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous() and is_at_hand(tensor, device):
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor.detach())


class _Prepared(NamedTuple):
    kind: Reordering
    index_type: torch.dtype | None
    session: Session
    # Calls take turns with it, under the session's lock.
    faults: torch.Tensor


@functools.cache
def _prepared(device: str, optimized: bool, value_bytes: int, *offsets: torch.dtype) -> _Prepared:
    from stridewise.passes.compiler.reorders import compile_reordering

    index_type = torch.promote_types(*offsets) if offsets else None
    kind = Reordering(value_bytes, index_type.itemsize if index_type else None, optimized)
    target = find_target(None, device)
    with _opening:
        session = device_for(target, device).open(compile_reordering(kind, target))
    # It outlives the mode of this call, and a session may copy into it.
    with torch.inference_mode(False):
        faults = torch.empty(1, dtype=torch.int32, device=session.torch_device)
    return _Prepared(kind, index_type, session, faults)
