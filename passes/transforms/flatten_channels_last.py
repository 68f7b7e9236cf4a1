"""Views between an image and its tokens are restated so that channels-last needs no copy."""

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.transforms.base import Compilation, Pass

_TOKENS = Permutation.channels_last(3)


class FlattenChannelsLast(Pass):
    """Only beside a transpose to or from tokens, which channels-first would have to make anyway."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in torch_ir.find(module, "aten.view"):
            if torch_ir.is_tensor(source := op.operands[0]) and _is_beside_tokens(op):
                before, after = (
                    Permutation.channels_last(len(shape_of(v))) for v in (source, op.result)
                )
                with torch_ir.before(op):
                    moved = torch_ir.view(
                        torch_ir.permute(source, before), after(shape_of(op.result))
                    )
                    torch_ir.replace(op, torch_ir.permute(moved, after.inverse()))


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
