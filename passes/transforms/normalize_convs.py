"""Rewrite every kind of convolution, and each of its gradients, as `stridewise.conv`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import F32
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.gemm.op import ConvOp
from stridewise.passes.kernels.gemm.problem import Role, operand_roles
from stridewise.passes.kernels.reduction.op import Reducing, wide
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give, require, stem
from stridewise.passes.transforms.step_functions import reaches_a_step

Emit = Callable[[ConvOp], ir.Value]
CONVOLUTIONS = "convolution", "conv1d", "conv2d", "conv3d"


@dataclass(frozen=True)
class _Geometry:
    """The settings that a convolution shares with its gradients, in aten's order."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @property
    def roles(self) -> tuple[Role, Role]:
        """The roles of the input and the output, which a transposed convolution swaps."""
        return ("features", "image") if self.transposed else ("image", "features")

    def replace(
        self,
        emit: Emit,
        like: ir.Value,
        computes: Role,
        known: dict[Role, ir.Value],
        *bias: ir.Value,
    ) -> None:
        """Replace the tensor `like` with the convolution that computes it, if anything reads it."""
        if not (any(like.uses) and torch_ir.is_tensor(like)):
            return
        shape = torch_ir.shape_of(like)
        per_channel = [torch_ir.view(each, (1, shape[1], *[1] * (len(shape) - 2))) for each in bias]
        operands = (*(known[role] for role in operand_roles(computes)), *per_channel)
        if any(0 in torch_ir.shape_of(operand) for operand in operands):
            give(like, torch_ir.zeros(like, operands[0]))
            return

        def per_axis(values: list[int]) -> tuple[int, ...]:
            return tuple(values * (len(shape) - 2) if len(values) == 1 else values)

        conv = ConvOp.in_logical_order(
            like,
            *operands,
            computes=computes,
            stride=per_axis(self.stride),
            dilation=per_axis(self.dilation),
            padding=per_axis(self.padding),
            groups=self.groups,
            epilogue=("add",) * len(bias),
            exact=1 if reaches_a_step(like) else None,
        )
        give(like, emit(conv))


def convolution_rules(emit: Emit) -> Rules:
    """Return rules that read each of ATen's convolutions as `ConvOp`s, and give those to `emit`."""
    rules = Rules()
    rules(*CONVOLUTIONS)(partial(_forward, emit))
    rules("convolution_backward")(partial(_backward, emit))
    return rules


def _forward(emit: Emit, op: ir.Operation, x: ir.Value, w: ir.Value, *operands: Any) -> None:
    bias, *settings = operands
    if stem(op) != "convolution":
        settings[3:3] = False, [0]
    require(len(torch_ir.shape_of(x)) == len(torch_ir.shape_of(w)))
    geometry = _Geometry(*settings)
    x_role, y_role = geometry.roles
    biases = [] if bias is None else [bias]
    geometry.replace(emit, op.result, y_role, {x_role: x, "filter": w}, *biases)


def _backward(emit: Emit, op: ir.Operation, *operands: Any) -> None:
    dy, x, w, _, *settings, _ = operands
    geometry, (dx, dw, db) = _Geometry(*settings), op.results
    x_role, y_role = geometry.roles
    known: dict[Role, ir.Value] = {x_role: x, "filter": w, y_role: dy}
    geometry.replace(emit, dx, x_role, known)
    geometry.replace(emit, dw, "filter", known)
    if any(db.uses) and torch_ir.is_tensor(db):
        r = Reducing("sum", shape := torch_ir.shape_of(dy), {*range(len(shape))} - {1})
        r.replace([db], (wide(r.input(dy)).apply("sum"), r.kept))


def _as_kernel_op(conv: ConvOp) -> ir.Value:
    require(conv.problem().accumulator == F32)
    return conv.emit()


class NormalizeConvs(Rewriting):
    """Rewrites f32, f16 and bf16 convolutions, and leaves the others to `normalize-reductions`."""

    rules, is_optional = convolution_rules(_as_kernel_op), True
