"""Compute each distinct op once (common subexpression elimination)."""

import re
from collections.abc import Hashable

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.transforms.base import Compilation, Pass

_IMPURE = re.compile(r"rand|bernoulli|dropout|uniform|normal\b|multinomial|!torch\.tensor")


class MergeRepeats(Pass):
    """Replaces an op with an earlier one of the same operands and attributes.

    Each layer of a transformer derives its mask and its positions anew. MLIR's own `cse` passes
    over most torch ops, which do not declare themselves pure, but a traced graph is functional.
    """

    is_optional = True

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for function in torch_ir.functions(module):
            earlier: dict[Hashable, ir.Operation] = {}
            for op in [each.operation for each in torch_ir.body_of(function)]:
                if not op.name.startswith("torch.") or len(op.regions) or not len(op.results):
                    continue
                settings = [(name, op.attributes[name]) for name in op.attributes]
                key = op.name, *op.operands, *settings, *(value.type for value in op.results)
                if (first := earlier.setdefault(key, op)) is not op and _is_functional(op):
                    for old, new in zip(op.results, first.results):
                        old.replace_all_uses_with(new)
                    op.erase()


def _is_functional(op: ir.Operation) -> bool:
    """Return whether an op gives the same again. IR from a file may draw numbers, or mutate."""
    return not _IMPURE.search(f"{torch_ir.name_of(op)} {op.results[0].type}")
