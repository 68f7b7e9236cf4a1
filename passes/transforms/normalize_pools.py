"""Rewrite 2-D pooling, and the gradient of max pooling, as `stridewise.pool`."""

import math
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import BYTE_TYPES
from stridewise.core.sizes import ends, is_static
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.pooling import MOST_TAPS, PoolKind, PoolOp
from stridewise.passes.transforms.rewriting import Rewriting, Rules, require

_BACKWARD = "stridewise.max_pool_backward"
_MEAN = "aten.avg_pool2d"
rules = Rules()


class NormalizePools(Rewriting):
    """Rewrites the pools that the stencil kernels take.

    The others are left to `normalize-windows`, which is slower.
    """

    rules, is_optional = rules, True


@rules("max_pool2d", "max_pool2d_with_indices", _MEAN, _BACKWARD)
def _rewrite(op: ir.Operation, *given: Any) -> None:
    name, (result, *indices) = torch_ir.name_of(op), op.results
    count = 2 if name == _BACKWARD else 1
    tensors, (size, stride, padding, *others) = given[:count][::-1], given[count:]
    kind: PoolKind = "max_backward" if name == _BACKWARD else "max"
    if name == _MEAN:
        ceil_mode, counts_padding, divisor = others
        counts_padding = counts_padding and any(padding)
        require(divisor is None and not (ceil_mode and counts_padding))
        kind, others = "mean" if counts_padding else "mean_inside", [[1]]
    settings = {"size": size, "stride": stride or size, "padding": padding, "dilation": others[0]}
    pairs = {key: (*values, *values)[:2] for key, values in settings.items()}
    require(all(is_static(*values) for values in pairs.values()))
    if kind == "mean_inside":
        # Some models pool globally with a window far larger than the image.
        reaches = zip(pairs["size"], torch_ir.shape_of(tensors[0])[-2:], pairs["padding"])
        pairs["size"] = tuple(min(taps, ends(image)[1] + pad) for taps, image, pad in reaches)
    if name == _BACKWARD and 0 in torch_ir.shape_of(result):
        result.replace_all_uses_with(tensors[0])
    elif (
        (torch_ir.holds_floats(result) or (kind == "max" and _holds_bytes(result)))
        and len(torch_ir.shape_of(result)) == 4
        and math.prod(pairs["size"]) <= MOST_TAPS
        and not any(any(value.uses) for value in indices)
    ):
        pool = PoolOp.in_logical_order(result, *tensors, kind=kind, **pairs)
        result.replace_all_uses_with(pool.emit())


def _holds_bytes(value: ir.Value) -> bool:
    return torch_ir.dtype_of(value) in BYTE_TYPES and 0 not in torch_ir.shape_of(value)
