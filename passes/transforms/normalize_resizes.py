"""Bilinear resizing, and nearest by whole factors, become `stridewise.resize`."""

from contextlib import suppress
from fractions import Fraction

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.resizing import ResizeOp, Sampling
from stridewise.passes.transforms.base import Compilation, Pass

_LINEAR, _NEAREST = "aten.upsample_bilinear2d.vec", "aten.upsample_nearest2d.vec"
# A GPU kernel's indices have 32 bits.
_LARGEST_PLACE = 2**30


class NormalizeResizes(Pass):
    """IREE has no bilinear resizing, and its nearest gathers single elements, in NCHW only."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in torch_ir.find(module, _LINEAR, _NEAREST):
            with suppress(torch_ir.NotConstantError), torch_ir.before(op):
                _rewrite(op)
        torch_ir.erase_dead_ops(module)


def _rewrite(op: ir.Operation) -> None:
    image, _, *corners, factors = op.operands
    if not (torch_ir.holds_floats(image) and torch_ir.holds_floats(op.result)):
        return
    sizes = list(zip(torch_ir.shape_of(image), torch_ir.shape_of(op.result)))[2:]
    scales = [
        (1 / Fraction(factor)).limit_denominator(_LARGEST_PLACE // (2 * old + 2))
        if factor and old != new
        else Fraction(old, new)
        for (old, new), factor in zip(sizes, torch_ir.constant_of(factors) or (None, None))
    ]
    linear = torch_ir.name_of(op) == _LINEAR
    if linear and torch_ir.constant_of(corners[0]):
        samplings = [Sampling(0, old - 1, max(new - 1, 1)) for old, new in sizes]
    elif linear:
        ratios = (scale.as_integer_ratio() for scale in scales)
        samplings = [Sampling(step - unit, 2 * step, 2 * unit) for step, unit in ratios]
    elif all(scale.numerator == 1 for scale in scales):
        samplings = [Sampling(0, 1, scale.denominator) for scale in scales]
    else:
        # Which element torch picks depends on how it rounds.
        return
    resize = ResizeOp.in_logical_order(
        op.result, image, linear=int(linear), samplings=tuple(samplings)
    )
    torch_ir.replace(op, resize.emit())
