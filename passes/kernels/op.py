"""The ops that become generated kernels. Each is a `torch.operator` that takes any memory order."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from iree.compiler import ir

from stridewise.core.dtypes import DType
from stridewise.core.permutation import Permutation
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.locations import place_of
from stridewise.passes.ir.modules import from_attribute, to_attribute
from stridewise.passes.kernels.verifying import InvalidOpError, expect

# By name. A family's op enters when its class is defined.
KERNEL_OPS: dict[str, type[KernelOp]] = {}


@dataclass(frozen=True, kw_only=True)
class KernelOp(ABC):
    """Operands and result are typed in memory order, while `shape` is the result's logical one.

    `layouts` has an entry for each operand, then the result's. Subclasses' fields are attributes.
    """

    name: ClassVar[str]
    # Whether its kernels favour channels-last, and what they lose otherwise, as a share of a copy.
    spatial: ClassVar[bool] = False
    layout_vote: ClassVar[float] = 0.001
    # Such an op has no `layouts`: like torch's elementwise ones, it is restated in another order.
    has_one_order: ClassVar[bool] = False

    operands: tuple[ir.Value, ...]
    layouts: tuple[Permutation, ...]
    shape: tuple[int, ...]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KERNEL_OPS[cls.name] = cls

    @abstractmethod
    def problem(self) -> Hashable:
        """All that a generator needs to know."""

    @property
    def dtype(self) -> DType:
        """The result's element type."""
        return torch_ir.dtype_of(self.operands[0])

    def verify(self) -> None:
        """Raise `InvalidOpError` unless the operands, the result and the attributes agree."""
        ranks = [*(len(torch_ir.shape_of(value)) for value in self.operands), len(self.shape)]
        expect([*map(len, self.layouts)] == ranks, "it needs a layout of each tensor's rank")

    def result_types(self) -> list[torch_ir.TensorType]:
        """Return the type of each result, in memory order."""
        return [torch_ir.tensor_type(self.layouts[-1](self.shape), self.dtype)]

    @classmethod
    def in_logical_order(cls, like: ir.Value, *operands: ir.Value, **settings: Any) -> Self:
        ranks = (len(torch_ir.shape_of(value)) for value in (*operands, like))
        layouts = tuple(map(Permutation.identity, ranks))
        return cls(operands=operands, layouts=layouts, shape=torch_ir.shape_of(like), **settings)

    @classmethod
    def _settings(cls) -> list[str]:
        shared = {field.name for field in dataclasses.fields(KernelOp)}
        return [field.name for field in dataclasses.fields(cls) if field.name not in shared]

    @classmethod
    def read(cls, op: ir.Operation) -> Self:
        layouts = tuple(map(Permutation, op.attributes["layouts"]))
        shape = layouts[-1].inverse()(torch_ir.shape_of(op.result))
        given = (name for name in cls._settings() if name in op.attributes)
        settings = {name: from_attribute(op.attributes[name]) for name in given}
        return cls(operands=tuple(op.operands), layouts=layouts, shape=shape, **settings)

    def emit(self) -> ir.Value:
        settings = ((name, getattr(self, name)) for name in self._settings())
        return torch_ir.emit(
            "operator",
            self.result_types()[0],
            *self.operands,
            name=ir.StringAttr.get(self.name),
            layouts=to_attribute(tuple(layout.axes for layout in self.layouts)),
            **{name: to_attribute(value) for name, value in settings if value is not None},
        )

    def specs(self, *names: str) -> list[TensorSpec]:
        """The operands and then the result. Operands that `names` leaves out are extras."""
        extras = (f"extra{index}" for index in range(len(self.operands) + 1 - len(names)))
        specs = [
            TensorSpec(
                name, order.inverse()(torch_ir.shape_of(v)), torch_ir.dtype_of(v), order.axes
            )
            for name, v, order in zip((*names[:-1], *extras), self.operands, self.layouts)
        ]
        return [*specs, TensorSpec(names[-1], self.shape, self.dtype, self.layouts[-1].axes)]


@dataclass(frozen=True, kw_only=True)
class FixedOrderOp(KernelOp):
    """Its tensors have a set order, and its results follow from its operands and settings."""

    has_one_order = True

    layouts: tuple[Permutation, ...] = ()
    shape: tuple[int, ...] = ()

    @classmethod
    def read(cls, op: ir.Operation) -> Self:
        settings = {name: from_attribute(op.attributes[name]) for name in cls._settings()}
        return cls(operands=tuple(op.operands), **settings)

    def emit_all(self) -> list[ir.Value]:
        """Emit the op, and return its results."""
        facts = {name: to_attribute(getattr(self, name)) for name in ("name", *self._settings())}
        return torch_ir.create("torch.operator", self.result_types(), self.operands, facts)


def read_kernel_op(op: ir.Operation) -> KernelOp:
    return KERNEL_OPS[torch_ir.name_of(op)].read(op)


def verified(op: ir.Operation) -> KernelOp:
    """Read one of our ops, and raise `InvalidOpError` with its source line if it is not valid."""
    try:
        (read := read_kernel_op(op)).verify()
        wanted = read.result_types()
        expect([*map(torch_ir.type_of, op.results)] == wanted, f"its results must be {wanted}")
    except (AssertionError, LookupError, StopIteration, TypeError, ValueError) as error:
        reason = error if isinstance(error, InvalidOpError) else f"it cannot be read: {error!r}"
        subject = place_of(torch_ir.name_of(op), op.location)
        raise InvalidOpError(f"{subject} is not valid: {reason}") from None
    return read


def verify_kernel_ops(module: ir.Operation) -> None:
    """Verify each of our ops in a module. To MLIR's own verifier they are opaque."""
    for op in torch_ir.find(module, *KERNEL_OPS):
        verified(op)
