"""Rewrite bilinear resizing, and nearest by integer factors, as `stridewise.resize`.

The gradient of any resize but an antialiased one becomes `stridewise.resize_gradient`.
"""

from fractions import Fraction
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import Guard
from stridewise.core.sizes import example, is_static, largest
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import add_guards
from stridewise.passes.kernels.resize import ResizeOp, Sampling
from stridewise.passes.kernels.resize_gradient import ResizeGradientOp
from stridewise.passes.transforms.rewriting import Rewriting, Rules, require

_LINEAR, _NEAREST = "aten.upsample_bilinear2d.vec", "aten.upsample_nearest2d.vec"
# A GPU kernel's indices have 32 bits.
_LARGEST_PLACE = 2**30
_GRADIENTS = {
    **{f"upsample_nearest{rank}d_backward": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d_backward": "nearest-exact" for rank in (1, 2, 3)},
    **{f"upsample_{name}d_backward": "linear" for name in ("linear1", "bilinear2", "trilinear3")},
    "upsample_bicubic2d_backward": "cubic",
}
rules = Rules()


class NormalizeResizes(Rewriting):
    """Rewrites resizes for a kernel that takes any memory order, a vector of channels at a time."""

    rules = rules


@rules(_LINEAR, _NEAREST)
def _rewrite(op: ir.Operation, image: ir.Value, _: object, *settings: Any) -> None:
    *corners, factors = settings
    require(torch_ir.holds_floats(image) and torch_ir.holds_floats(op.result))
    sizes = list(zip(torch_ir.shape_of(image), torch_ir.shape_of(op.result)))[2:]
    given = factors or (None, None)
    ratios = [_ratio(op, old, new, factor) for (old, new), factor in zip(sizes, given)]
    linear = torch_ir.name_of(op) == _LINEAR
    if linear and corners[0]:
        samplings = [Sampling(0, old - 1, largest(new - 1, 1)) for old, new in sizes]
    elif linear:
        samplings = [Sampling(step - unit, 2 * step, 2 * unit) for step, unit in ratios]
    elif all(step == 1 for step, _ in ratios):
        samplings = [Sampling(0, 1, unit) for _, unit in ratios]
    else:
        # Which element torch picks depends on how it rounds.
        return
    margins = (2 * _LARGEST_PLACE - new * each.step for (_, new), each in zip(sizes, samplings))
    guards = (Guard(n, "a resize would be too large") for n in margins if not is_static(n))
    add_guards(op.parent.parent, guards)
    resize = ResizeOp.in_logical_order(
        op.result, image, linear=int(linear), samplings=tuple(samplings)
    )
    torch_ir.replace(op, resize.emit())


@rules(*_GRADIENTS)
def _gradient(op: ir.Operation, dy: ir.Value, _: object, shape: object, *settings: Any) -> None:
    require(torch_ir.holds_floats(dy) and torch_ir.holds_floats(op.result))
    mode = _GRADIENTS[torch_ir.name_of(op).removeprefix("aten.")]
    corners, *given = settings if mode in ("linear", "cubic") else (False, *settings)
    sizes = zip(torch_ir.shape_of(op.result)[2:], torch_ir.shape_of(dy)[2:], given)
    factors = tuple(float(factor or 0) * (old != new) for old, new, factor in sizes)
    made = ResizeGradientOp.in_logical_order(
        op.result, dy, mode=mode, corners=int(corners), factors=factors
    )
    torch_ir.replace(op, made.emit())


def _ratio(op: ir.Operation, old: int, new: int, factor: float | None) -> tuple[int, int]:
    """Return the step through the image per result element, as (numerator, denominator).

    torch ignores a scale factor that leaves the size as it is.
    """
    if factor and old != new:
        changes = largest(new - old, old - new) - 1
        add_guards(op.parent.parent, [Guard(changes, "a resize would leave its size as it is")])
        room = old if is_static(old) else 4 * example(old)
        step = (1 / Fraction(factor)).limit_denominator(_LARGEST_PLACE // (2 * room + 2))
        return step.as_integer_ratio()
    if is_static(old, new):
        return Fraction(old, new).as_integer_ratio()
    return (1, new // old) if is_static(new // old) and new % old == 0 else (old, new)
