"""Convolutions and matrix products in the IR."""

from dataclasses import dataclass

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.base import KernelOp
from stridewise.passes.ops.products.problem import (
    ConvProblem,
    MatmulProblem,
    Role,
    Window,
    operand_roles,
)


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

    name, spatial = "stridewise.conv", True

    computes: Role
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int
    # 1 where sums of integers have to stay exact, which rules out Winograd's algorithm.
    exact: int | None = None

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
