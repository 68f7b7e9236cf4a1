"""The rewrite driver: a pass is a table from op names to the rules that rewrite those ops."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.elementwise.reading import stem_of
from stridewise.passes.transforms.base import Compilation, Pass

F = TypeVar("F", bound=Callable[..., None])


class NoMatchError(Exception):
    """A rule raises this to leave its op as it is."""


def require(condition: object) -> None:
    """Leave the op that a rule is rewriting as it is, unless `condition` holds."""
    if not condition:
        raise NoMatchError


@dataclass
class Context:
    """The module and the compile's settings, for a rule that needs more than its op."""

    module: ir.Operation
    compilation: Compilation

    @cached_property
    def constants(self) -> set[ir.Value]:
        """The values that depend on weights alone, and so are computed once, at load."""
        made = {value for op in torch_ir.operations(self.module) for value in op.results}
        return made - torch_ir.depending_on_arguments(self.module)


class _Rule(NamedTuple):
    rewrite: Callable[..., None]
    takes_context: bool


class Rules(dict[str, _Rule]):
    """A table of rewrite rules, by op name. It is also the decorator that adds one."""

    def __call__(self, *names: str, context: bool = False) -> Callable[[F], F]:
        """Register a rule for these ops. A name is ATen's unless it says otherwise.

        The rule gets the op, then its operands: tensors as MLIR values, and constants as Python's.
        With `context` it gets a `Context` before them all.
        """

        def register(rewrite: F) -> F:
            for name in names:
                is_whole = name.startswith(("aten.", "prims.", "stridewise."))
                self[name if is_whole else f"aten.{name}"] = _Rule(rewrite, context)
            return rewrite

        return register


class Rewriting(Pass):
    """A pass that applies its `rules` to each op once, in program order.

    New ops go in front of the one that is rewritten, and inherit its source line. An op with an
    operand that is neither a tensor nor a constant is left alone.
    """

    rules: ClassVar[Rules]

    @property
    def lowers(self) -> Collection[str]:
        return self.rules

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        context, rules = Context(module, compilation), self.rules
        named = ((op, torch_ir.name_of(op)) for op in torch_ir.operations(module))
        found = [(op, rules.get(name) or rules.get(any_overload(name))) for op, name in named]
        for op, rule in found:
            if rule:
                with suppress(NoMatchError, torch_ir.NotConstantError), torch_ir.before(op):
                    operands = map(torch_ir.tensor_or_constant, op.operands)
                    rule.rewrite(*[context] * rule.takes_context, op, *operands)


def any_overload(name: str) -> str:
    """Return `aten.add.*` for `aten.add.Tensor`."""
    return f"aten.{stem_of(name)}.*"


def give(old: ir.Value, new: ir.Value) -> None:
    """Make the users of `old` read `new`, cast and viewed to the type that they expect."""
    new = torch_ir.view(torch_ir.convert(new, torch_ir.dtype_of(old)), torch_ir.shape_of(old))
    old.replace_all_uses_with(new)


def stem(op: ir.Operation) -> str:
    """Return an ATen op's bare name: `softmax` for `aten._softmax`."""
    return stem_of(torch_ir.name_of(op)).strip("_")
