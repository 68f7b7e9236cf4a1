"""The ops that become generated kernels. Each is a `torch.operator` that takes any memory order."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import from_attribute, to_attribute
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.signatures.spec import TensorSpec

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
            torch_ir.with_shape(self.operands[0], self.layouts[-1](self.shape)),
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
        return [*specs, TensorSpec(names[-1], self.shape, specs[0].dtype, self.layouts[-1].axes)]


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

    def emit_as(self, *kinds: torch_ir.TensorType) -> list[ir.Value]:
        facts = {name: to_attribute(getattr(self, name)) for name in ("name", *self._settings())}
        return torch_ir.create("torch.operator", kinds, self.operands, facts)


def read_kernel_op(op: ir.Operation) -> KernelOp:
    return KERNEL_OPS[torch_ir.name_of(op)].read(op)
