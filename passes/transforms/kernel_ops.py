"""The ops that become generated kernels. Each is a `torch.operator` that takes any memory order."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias, get_args

from iree.compiler import ir

from stridewise.passes.kernels.cpu.attention import AttentionProblem
from stridewise.passes.kernels.pooling import PoolKind, PoolProblem
from stridewise.passes.kernels.problem import (
    ConvProblem,
    MatmulProblem,
    Role,
    Window,
    operand_roles,
)
from stridewise.passes.kernels.resizing import ResizeProblem, Sampling
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.transforms import torch_ir


@dataclass(frozen=True, kw_only=True)
class KernelOp:
    """Operands and result are typed in memory order, while `shape` is the result's logical one.

    `layouts` has an entry for each operand, then the result's. Subclasses' fields are attributes.
    """

    name: ClassVar[str]

    operands: tuple[ir.Value, ...]
    layouts: tuple[Permutation, ...]
    shape: tuple[int, ...]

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
        settings = {name: _from_attribute(op.attributes[name]) for name in cls._settings()}
        return cls(operands=tuple(op.operands), layouts=layouts, shape=shape, **settings)

    def emit(self) -> ir.Value:
        return torch_ir.emit(
            "operator",
            torch_ir.with_shape(self.operands[0], self.layouts[-1](self.shape)),
            *self.operands,
            name=ir.StringAttr.get(self.name),
            layouts=_to_attribute(tuple(layout.axes for layout in self.layouts)),
            **{name: _to_attribute(getattr(self, name)) for name in self._settings()},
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
class ProductOp(KernelOp):
    """Two factors, then a tensor for each step of the epilogue that reads one.

    Those have the result's rank, and are broadcast along their axes of size 1.
    """

    epilogue: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ConvOp(ProductOp):
    """Computes one of image, filter and features from the other two, which come in that order.

    `padding` is the leading one; the shapes imply the trailing one.
    """

    name = "stridewise.conv"

    computes: Role
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int

    def problem(self) -> ConvProblem:
        roles = operand_roles(self.computes)
        first, second, *extras, result = self.specs(*roles, self.computes)
        named = {spec.name: spec for spec in (first, second, result)}
        image, filter, features = named["image"], named["filter"], named["features"]
        sizes = (image.shape[2:], filter.shape[2:], features.shape[2:])
        windows = tuple(map(Window, *sizes, self.stride, self.dilation, self.padding))
        frozen = "filter" in roles and torch_ir.is_frozen(self.operands[roles.index("filter")])
        return ConvProblem(
            self.computes,
            image,
            filter,
            features,
            windows,
            self.groups,
            self.epilogue,
            tuple(extras),
            frozen,
        )


@dataclass(frozen=True, kw_only=True)
class MatmulOp(ProductOp):
    """Two matrices, or two batches of them."""

    name = "stridewise.matmul"

    def problem(self) -> MatmulProblem:
        *operands, result = self.specs("input", "other", "product")
        frozen = torch_ir.is_frozen(self.operands[1])
        return MatmulProblem(tuple(operands), result, self.epilogue, frozen)


@dataclass(frozen=True, kw_only=True)
class PoolOp(KernelOp):
    name = "stridewise.pool"

    kind: PoolKind
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]

    def problem(self) -> PoolProblem:
        backward = self.kind == "max_backward"
        *operands, result = self.specs("image", *["gradient"] * backward, "result")
        sizes = (operands[0].shape[2:], self.size, (operands[1] if backward else result).shape[2:])
        windows = tuple(map(Window, *sizes, self.stride, self.dilation, self.padding))
        return PoolProblem(self.kind, tuple(operands), result, windows)


@dataclass(frozen=True, kw_only=True)
class ResizeOp(KernelOp):
    name = "stridewise.resize"

    linear: int
    samplings: tuple[tuple[int, ...], ...]

    def problem(self) -> ResizeProblem:
        image, result = self.specs("image", "result")
        samplings = tuple(Sampling(*each) for each in self.samplings)
        return ResizeProblem(image, result, bool(self.linear), samplings)


@dataclass(frozen=True, kw_only=True)
class AttentionOp(KernelOp):
    """The key is logically transposed, as the first product takes it."""

    name = "stridewise.attention"

    scale: float
    safe: int

    def problem(self) -> AttentionProblem:
        names = ("query", "key", "value", "mask")[: len(self.operands)]
        *operands, result = self.specs(*names, "result")
        return AttentionProblem(tuple(operands), result, self.scale, bool(self.safe))


_AnyOp: TypeAlias = ConvOp | MatmulOp | PoolOp | ResizeOp | AttentionOp
_KINDS: dict[str, type[_AnyOp]] = {kind.name: kind for kind in get_args(_AnyOp)}
KERNEL_OPS = tuple(_KINDS)


def read_kernel_op(op: ir.Operation) -> _AnyOp:
    return _KINDS[torch_ir.name_of(op)].read(op)


def _to_attribute(value: Any) -> ir.Attribute:
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, float):
        return ir.FloatAttr.get_f64(value)
    if value and isinstance(value[0], int):
        return ir.DenseI64ArrayAttr.get(list(value))
    return ir.ArrayAttr.get(list(map(_to_attribute, value)))


def _from_attribute(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(_from_attribute, attribute))
    return tuple(attribute) if isinstance(attribute, ir.DenseI64ArrayAttr) else attribute.value
