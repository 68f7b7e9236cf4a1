"""The base class of the ops that become generated kernels.

In the IR each is a `torch.operator` whose name starts with `stridewise.`. Most take their tensors
in any memory order.
"""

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

# Every kernel op's class, by op name. Defining a subclass with a `name` registers it.
KERNEL_OPS: dict[str, type[KernelOp]] = {}


@dataclass(frozen=True, kw_only=True)
class KernelOp(ABC):
    """A Python view of an op that becomes generated kernels.

    Operands and result are typed in memory order, while `shape` is the result's logical shape.
    `layouts` has an entry for each operand, then one for the result. A subclass's own fields are
    the op's MLIR attributes.
    """

    name: ClassVar[str]
    # Whether its kernels favour channels-last, and what another order costs, as a share of a copy.
    spatial: ClassVar[bool] = False
    layout_vote: ClassVar[float] = 0.001
    # If set, no pass chooses its `layouts`. Like torch's elementwise ops, it changes order only by
    # being rewritten on permuted tensors.
    has_one_order: ClassVar[bool] = False

    operands: tuple[ir.Value, ...]
    layouts: tuple[Permutation, ...]
    shape: tuple[int, ...]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KERNEL_OPS[cls.name] = cls

    @abstractmethod
    def problem(self) -> Hashable:
        """Return all that a generator needs to know about this op."""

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
        """Return an op on tensors in logical order, whose result has the shape of `like`."""
        ranks = (len(torch_ir.shape_of(value)) for value in (*operands, like))
        layouts = tuple(map(Permutation.identity, ranks))
        return cls(operands=operands, layouts=layouts, shape=torch_ir.shape_of(like), **settings)

    @classmethod
    def _settings(cls) -> list[str]:
        shared = {field.name for field in dataclasses.fields(KernelOp)}
        return [field.name for field in dataclasses.fields(cls) if field.name not in shared]

    @classmethod
    def read(cls, op: ir.Operation) -> Self:
        """Return the Python view of an op in the IR."""
        layouts = tuple(map(Permutation, op.attributes["layouts"]))
        shape = layouts[-1].inverse()(torch_ir.shape_of(op.result))
        given = (name for name in cls._settings() if name in op.attributes)
        settings = {name: from_attribute(op.attributes[name]) for name in given}
        return cls(operands=tuple(op.operands), layouts=layouts, shape=shape, **settings)

    def emit(self) -> ir.Value:
        """Emit the op at the current insertion point, and return its result."""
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
        """Describe the operands and then the result, which takes the last of `names`.

        Operands that `names` leaves out are called `extra0`, `extra1` and so on.
        """
        extras = (f"extra{index}" for index in range(len(self.operands) + 1 - len(names)))
        specs = []
        for name, value, order in zip((*names[:-1], *extras), self.operands, self.layouts):
            shape, dtype = torch_ir.type_of(value)
            specs.append(TensorSpec(name, order.inverse()(shape), dtype, order.axes))
        return [*specs, TensorSpec(names[-1], self.shape, self.dtype, self.layouts[-1].axes)]


@dataclass(frozen=True, kw_only=True)
class FixedOrderOp(KernelOp):
    """A kernel op whose tensors have one set memory order.

    The types of its results follow from its operands and attributes.
    """

    has_one_order = True

    layouts: tuple[Permutation, ...] = ()
    shape: tuple[int, ...] = ()

    @classmethod
    def read(cls, op: ir.Operation) -> Self:
        given = (name for name in cls._settings() if name in op.attributes)
        settings = {name: from_attribute(op.attributes[name]) for name in given}
        return cls(operands=tuple(op.operands), **settings)

    def emit_all(self) -> list[ir.Value]:
        """Emit the op, and return its results."""
        facts = {name: to_attribute(getattr(self, name)) for name in ("name", *self._settings())}
        return torch_ir.create("torch.operator", self.result_types(), self.operands, facts)


def read_kernel_op(op: ir.Operation) -> KernelOp:
    """Return the Python view of any of our ops, without verifying it."""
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
