"""Checks and runs one call of a ragged reorder."""

from typing import Any, NamedTuple

import torch

from stridewise.errors import DeviceError, InvalidValueError
from stridewise.forks import keep_to_one_thread_if_forked
from stridewise.machine import require_memory
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.reorder import VALUE_TYPES, Shape
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype
from stridewise.runtime_bench.devices.gpu.torch_gpu import uri_of
from stridewise.runtime_bench.runtime.arguments import plain_address, require_dense
from stridewise.runtime_bench.runtime.reorder_faults import find_fault
from stridewise.runtime_bench.runtime.reorder_sessions import DirectReorderer, reorderer

_SURELY_FITS = 2**24
_VARIANTS = ("optimized", "baseline")
_VALUE_TYPES = frozenset(map(torch_dtype, VALUE_TYPES))
_OFFSET_TYPES = frozenset((torch.int32, torch.int64))
# The reorderers that the fast path may use, by their dtypes. The general path adds them.
_ready: dict[tuple[torch.dtype, ...], DirectReorderer] = {}


def usual_indices(
    before: Any, values: Any, after: Any, requests: Any, ads: Any, broadcast: Any, total: Any
) -> torch.Tensor | None:
    """Reorder indices on the fast path, which takes only valid calls on plain CPU tensors.

    Returns None for any other call, which must then take the general path.
    """
    inputs = plain_address(before), plain_address(values), plain_address(after)
    if 0 in inputs or not (requests_at := plain_address(requests)):
        return None
    mover = _ready.get((values.dtype, requests.dtype, before.dtype, after.dtype))
    dense = before.stride() == values.stride() == after.stride() == requests.stride() == (1,)
    if not (mover and dense and type(ads) is type(total) is int and type(broadcast) is bool):
        return None
    count, batch = values.numel(), requests.numel() - 1
    if not 0 < ads < 2**31 - 1 or batch < 1:
        return None
    tables, rest = divmod(after.numel() - 1, ads)
    results = total if broadcast else count
    agree = not rest and before.numel() - 1 == tables * (batch if broadcast else ads)
    if not (agree and tables > 0 and count and 0 < results < _SURELY_FITS):
        return None
    keep_to_one_thread_if_forked()
    shape = Shape(batch, tables, ads, broadcast, count, results)
    return mover.run(shape, values, *inputs, requests_at)


def check_values(name: str, value: Any, dtypes: frozenset[torch.dtype] = _VALUE_TYPES) -> None:
    """Raise unless the argument `name` is a dense 1-D tensor of one of `dtypes`."""
    if require_dense(name, value).dtype not in dtypes:
        allowed = ", ".join(sorted(map(dtype_name, dtypes)))
        raise InvalidValueError(f"{name} must be one of {allowed}; got {dtype_name(value.dtype)}")
    if value.dim() != 1:
        raise InvalidValueError(f"{name} must have one axis, got shape {tuple(value.shape)}")


def check_offsets(name: str, value: Any) -> int:
    """Check a tensor of offsets, and return the number of segments that it delimits."""
    check_values(name, value, _OFFSET_TYPES)
    if not (entries := value.numel()):
        raise InvalidValueError(f"{name} is empty, and must at least hold its leading zero")
    return int(entries - 1)


class ReorderCall(NamedTuple):
    """The shape and the tensors of one ragged reorder."""

    shape: Shape
    values: torch.Tensor
    batch_offsets: torch.Tensor
    # The offsets before and after the reorder. A reorder of lengths has none.
    offsets: tuple[torch.Tensor, ...] = ()

    def run(self, device: str | None, variant: str) -> torch.Tensor:
        """Return the reordered values. Raises `InvalidValueError` if the offsets are invalid."""
        shape, values, offsets = self.shape, self.values, self.offsets
        keep_to_one_thread_if_forked()
        optimized = fields.choice("variant", variant, _VARIANTS) == _VARIANTS[0]
        if not (shape.results and shape.values and shape.requests and shape.tables):
            # Drivers refuse empty buffers, and there is nothing to move.
            self._raise_any_fault()
            return values.new_zeros(shape.results)
        if shape.results > shape.values:
            self._require_room()
        if max(shape.ads, shape.requests, shape.tables) >= 2**31 - 1:
            raise InvalidValueError("num_ads_in_batch, requests and tables must be below 2^31 - 1")
        device = device or ("cpu" if values.is_cpu else uri_of(values.device))
        mover = reorderer(device, optimized, values.dtype, *[each.dtype for each in offsets])
        if optimized and device == "cpu" and isinstance(mover, DirectReorderer):
            _ready[mover.dtypes] = mover
        if (results := mover.move(shape, (values, self.batch_offsets, *offsets))) is None:
            self._raise_any_fault()
            raise DeviceError("the offsets changed while they were being read")
        return results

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
