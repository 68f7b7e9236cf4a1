"""Bilinear resizing, and nearest by whole factors, become `stridewise.resize`."""

from contextlib import suppress
from fractions import Fraction

from iree.compiler import ir

from stridewise.passes.artifact import Need
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import add_needs
from stridewise.passes.ops.resizing import ResizeOp, Sampling
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.sizes import example, is_fixed, largest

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
    given = torch_ir.constant_of(factors) or (None, None)
    ratios = [_ratio(op, old, new, factor) for (old, new), factor in zip(sizes, given)]
    linear = torch_ir.name_of(op) == _LINEAR
    if linear and torch_ir.constant_of(corners[0]):
        samplings = [Sampling(0, old - 1, largest(new - 1, 1)) for old, new in sizes]
    elif linear:
        samplings = [Sampling(step - unit, 2 * step, 2 * unit) for step, unit in ratios]
    elif all(step == 1 for step, _ in ratios):
        samplings = [Sampling(0, 1, unit) for _, unit in ratios]
    else:
        # Which element torch picks depends on how it rounds.
        return
    margins = (2 * _LARGEST_PLACE - new * each.step for (_, new), each in zip(sizes, samplings))
    add_needs(
        op.parent.parent,
        (Need(n, "a resize would be too large") for n in margins if not is_fixed(n)),
    )
    resize = ResizeOp.in_logical_order(
        op.result, image, linear=int(linear), samplings=tuple(samplings)
    )
    torch_ir.replace(op, resize.emit())


def _ratio(op: ir.Operation, old: int, new: int, factor: float | None) -> tuple[int, int]:
    """The step through the image for each element of the result. torch ignores a factor that
    leaves the size as it is.
    """
    if factor and old != new:
        changes = largest(new - old, old - new) - 1
        add_needs(op.parent.parent, [Need(changes, "a resize would leave its size as it is")])
        room = old if is_fixed(old) else 4 * example(old)
        return (
            (1 / Fraction(factor))
            .limit_denominator(_LARGEST_PLACE // (2 * room + 2))
            .as_integer_ratio()
        )
    if is_fixed(old, new):
        return Fraction(old, new).as_integer_ratio()
    return (1, new // old) if is_fixed(new // old) and new % old == 0 else (old, new)
