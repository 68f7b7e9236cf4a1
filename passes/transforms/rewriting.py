"""Passes that are a table from an op's name to the function that rewrites it."""

from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.elementwise.reading import stem_of
from stridewise.passes.transforms.base import Compilation, Pass

Rule = Callable[..., None]


class Rules(dict[str, Rule]):
    """A rule takes the op, then its operands as tensors and Python's values."""

    def __call__(self, *names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys((f"aten.{name}" for name in names), rule))
            return rule

        return register


class Rewriting(Pass):
    rules: ClassVar[Rules]

    def rules_for(self, compilation: Compilation) -> Rules:
        return self.rules

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        rules = self.rules_for(compilation)
        for op in torch_ir.find(module, *rules):
            with suppress(torch_ir.NotConstantError), torch_ir.before(op):
                rules[torch_ir.name_of(op)](op, *map(torch_ir.tensor_or_constant, op.operands))
        torch_ir.erase_dead_ops(module)


def give(old: ir.Value, new: ir.Value) -> None:
    """The readers of `old` get `new`, in the shape and type that they expect."""
    new = torch_ir.view(torch_ir.convert(new, torch_ir.dtype_of(old)), torch_ir.shape_of(old))
    old.replace_all_uses_with(new)


def stem(op: ir.Operation) -> str:
    return stem_of(torch_ir.name_of(op)).strip("_")
