"""Fold a zero pad before a convolution, or a crop after a transposed one, into the op."""

from dataclasses import replace

from iree.compiler import ir

from stridewise.core.sizes import example, is_static
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.gemm.op import ConvOp
from stridewise.passes.transforms.rewriting import Rewriting, Rules

rules = Rules()


class FoldPad(Rewriting):
    """Folds pads and crops into a convolution's `padding` and shapes.

    Both only move the image's edge, which those already describe.
    """

    rules, is_optional = rules, True


@rules(ConvOp.name)
def _fold(op: ir.Operation, *_: object) -> None:
    fold = _fold_crop if op.attributes["computes"].value == "image" else _fold_pad
    while folded := fold(op):
        op = folded


def _fold_pad(op: ir.Operation) -> ir.Operation | None:
    conv = ConvOp.read(op)
    pad = torch_ir.producer(conv.operands[0], "aten.constant_pad_nd")
    if pad is None or torch_ir.constant_of(pad.operands[2]) != 0:
        return None
    sides = conv.layouts[0].inverse()(torch_ir.pad_sides(pad))
    if not all(is_static(n) and n >= 0 for pair in sides for n in pair) or any(sides[0] + sides[1]):
        return None
    padding = tuple(pad + before for pad, (before, _) in zip(conv.padding, sides[2:]))
    with torch_ir.before(op):
        operands = (pad.operands[0], *conv.operands[1:])
        folded = replace(conv, operands=operands, padding=padding).emit()
    torch_ir.replace(op, folded)
    return folded.owner.operation


def _fold_crop(op: ir.Operation) -> ir.Operation | None:
    conv = ConvOp.read(op)
    crop = torch_ir.only_user(op.result, "aten.slice.Tensor")
    if crop is None or any(set(extra.shape[2:]) != {1} for extra in conv.problem().extras):
        return None
    position, start, _, step = map(torch_ir.constant_of, crop.operands[1:])
    axis, kept = conv.layouts[-1][position], torch_ir.shape_of(crop.result)[position]
    start = (start or 0) + conv.shape[axis] * (example(start or 0) < 0)
    if axis < 2 or step != 1 or not kept or not is_static(start):
        return None
    shape, padding = list(conv.shape), list(conv.padding)
    shape[axis] = kept
    padding[axis - 2] += max(start, 0)
    with torch_ir.before(op):
        folded = replace(conv, shape=tuple(shape), padding=tuple(padding)).emit()
    torch_ir.replace(crop, folded)
    op.erase()
    return folded.owner.operation
