"""2-D pooling, and the gradient of its maximum, become `stridewise.pool`."""

import math
from contextlib import suppress

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.pooling import MOST_TAPS, PoolKind, PoolOp
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.sizes import ends, is_fixed

_BACKWARD = "stridewise.max_pool_backward"
_MEAN = "aten.avg_pool2d"


class NormalizePools(Pass):
    """IREE's own pooling needs a padded copy, and takes NCHW only."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        maxima = ("aten.max_pool2d", "aten.max_pool2d_with_indices")
        for op in torch_ir.find(module, *maxima, _MEAN, _BACKWARD):
            with suppress(torch_ir.NotConstantError), torch_ir.before(op):
                _rewrite(op)
        torch_ir.erase_dead_ops(module)


def _rewrite(op: ir.Operation) -> None:
    name, (result, *indices) = torch_ir.name_of(op), op.results
    count = 2 if name == _BACKWARD else 1
    tensors = list(op.operands)[:count][::-1]
    size, stride, padding, *others = map(torch_ir.constant_of, list(op.operands)[count:])
    kind: PoolKind = "max_backward" if name == _BACKWARD else "max"
    if not torch_ir.is_tensor(tensors[0]):
        return
    if name == _MEAN:
        ceil_mode, counts_padding, divisor = others
        counts_padding = counts_padding and any(padding)
        if divisor is not None or (ceil_mode and counts_padding):
            return
        kind, others = "mean" if counts_padding else "mean_inside", [[1]]
    settings = {"size": size, "stride": stride or size, "padding": padding, "dilation": others[0]}
    pairs = {key: (*values, *values)[:2] for key, values in settings.items()}
    if not all(is_fixed(*values) for values in pairs.values()):
        return
    if kind == "mean_inside":
        # Some models pool globally with a window far larger than the image.
        reaches = zip(pairs["size"], torch_ir.shape_of(tensors[0])[-2:], pairs["padding"])
        pairs["size"] = tuple(min(taps, ends(image)[1] + pad) for taps, image, pad in reaches)
    if name == _BACKWARD and 0 in torch_ir.shape_of(result):
        result.replace_all_uses_with(tensors[0])
    elif (
        torch_ir.holds_floats(result)
        and len(torch_ir.shape_of(result)) == 4
        and math.prod(pairs["size"]) <= MOST_TAPS
        and not any(any(value.uses) for value in indices)
    ):
        pool = PoolOp.in_logical_order(result, *tensors, kind=kind, **pairs)
        result.replace_all_uses_with(pool.emit())
