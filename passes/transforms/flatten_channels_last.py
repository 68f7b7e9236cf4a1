"""Rewrite views between an image and its tokens, so that channels-last needs no copy."""

from iree.compiler import ir

from stridewise.core.permutation import Permutation
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give, require

_TOKENS = Permutation.channels_last(3)
rules = Rules()


class FlattenChannelsLast(Rewriting):
    """Rewrites a view between (N, C, H, W) and (N, C, H * W) as one on channels-last tensors.

    It applies only beside a transpose to or from tokens, (N, H * W, C), since channels-first would
    have to make that copy anyway.
    """

    rules, is_optional = rules, True


@rules("view")
def _flatten(op: ir.Operation, source: ir.Value, _: object) -> None:
    require(_is_beside_tokens(op))
    before, after = (Permutation.channels_last(len(shape_of(v))) for v in (source, op.result))
    moved = torch_ir.view(torch_ir.permute(source, before), after(shape_of(op.result)))
    give(op.result, torch_ir.permute(moved, after.inverse()))


def _is_beside_tokens(view: ir.Operation) -> bool:
    old, new = shape_of(view.operands[0]), shape_of(view.result)
    if old[:2] != new[:2] or min(len(old), len(new)) != 3 or len(old) == len(new):
        return False
    if len(new) == 3:
        return any(torch_ir.reordering(use.owner.operation) == _TOKENS for use in view.result.uses)
    source = view.operands[0]
    while not isinstance(source.owner, ir.Block) and (
        order := torch_ir.reordering(source.owner.operation)
    ):
        if order == _TOKENS:
            return True
        source = source.owner.operands[0]
    return False
