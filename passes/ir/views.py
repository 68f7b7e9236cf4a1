"""A torch graph as values that `match` can take apart."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import DType
from stridewise.errors import InvalidValueError
from stridewise.passes.ir import torch_ir


class Op:
    """A tensor, and the op that makes it. `Op("aten.relu", [Op("aten.mm", [a, b])])` is a pattern.

    `args` has an `Op` for each tensor, and a Python value for each constant.
    """

    __match_args__ = ("name", "args")

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.operation = None if isinstance(value.owner, ir.Block) else value.owner.operation
        self._added: list[ir.Operation] = []

    @classmethod
    def all_in(cls, module: ir.Operation) -> list[Op]:
        """Return an `Op` for each tensor that an op in the module makes, in program order."""
        values = (value for op in torch_ir.operations(module) for value in op.results)
        return [cls(value) for value in values if torch_ir.is_tensor(value)]

    @property
    def name(self) -> str:
        """The op's name, such as `aten.relu`, or `argument` for an input of the function."""
        return torch_ir.name_of(self.operation) if self.operation else "argument"

    @property
    def args(self) -> list[Any]:
        """The operands: an `Op` for each tensor, and a Python value for each constant."""
        return list(map(_viewed, self.operation.operands)) if self.operation else []

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
        return torch_ir.shape_of(self.value)

    @property
    def dtype(self) -> DType:
        """The tensor's element type."""
        return torch_ir.dtype_of(self.value)

    @property
    def users(self) -> int:
        """How many times the tensor is used."""
        return sum(1 for _ in self.value.uses)

    def new(
        self, name: str, *args: Any, shape: Sequence[int] | None = None, dtype: str | None = None
    ) -> Op:
        """Add an op after this one, and return its result, by default of this shape and dtype."""
        with self._place, self.value.location:
            shape = self.shape if shape is None else shape
            kind = torch_ir.tensor_type(shape, DType(dtype or self.dtype))
            made = Op(torch_ir.emit(name, kind, *map(self._operand, args)))
        self._added.append(made.operation)
        return made

    def replace_with(self, other: Op) -> None:
        """Make this tensor's users read `other` instead, except for the ops that `new` added."""
        if not torch_ir.same_type(other.value, self.value):
            raise InvalidValueError(f"{self} cannot be replaced with {other}")
        self.value.replace_all_uses_except(other.value, self._added)

    @cached_property
    def _place(self) -> ir.InsertionPoint:
        if self.operation:
            return ir.InsertionPoint.after(self.operation)
        return ir.InsertionPoint.at_block_begin(self.value.owner)

    def _operand(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple) and any(isinstance(item, Op) for item in arg):
            kind = ir.Type.parse("!torch.list<vtensor>")
            tensors = torch_ir.emit(torch_ir.LIST, kind, *(item.value for item in arg))
            self._added.append(tensors.owner.operation)
            return tensors
        return arg.value if isinstance(arg, Op) else arg

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.value.type}>"


def _viewed(value: ir.Value) -> Any:
    if items := torch_ir.producer(value, torch_ir.LIST):
        return list(map(_viewed, items.operands))
    try:
        return torch_ir.constant_of(value)
    except torch_ir.NotConstantError:
        return Op(value)
