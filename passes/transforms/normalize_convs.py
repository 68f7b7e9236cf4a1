"""Every flavour of convolution, and each of its gradients, becomes `stridewise.conv`."""

from contextlib import suppress
from dataclasses import dataclass

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ops.products.op import ConvOp
from stridewise.passes.ops.products.problem import Role, operand_roles
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.steps import reaches_a_step


class NormalizeConvs(Pass):
    """Convolutions of other types, or of dynamic shapes, are left to IREE."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        rewrites = {"aten.convolution": _forward, "aten.convolution_backward": _backward}
        rewrites |= dict.fromkeys(("aten.conv1d", "aten.conv2d", "aten.conv3d"), _forward)
        for op in torch_ir.find(module, *rewrites):
            tensors = [value for value in (*op.operands[:2], *op.results) if _is_given(value)]
            if all(_is_generated(value) for value in tensors):
                with suppress(torch_ir.NotConstantError), torch_ir.before(op):
                    rewrites[torch_ir.name_of(op)](op)
        torch_ir.erase_dead_ops(module)


def _is_given(value: ir.Value) -> bool:
    return not torch_ir.is_none(value)


def _is_generated(value: ir.Value) -> bool:
    return torch_ir.is_tensor(value) and torch_ir.dtype_of(value) in torch_ir.GENERATED_TYPES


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
        """What x and y are. A transposed convolution is a plain one read backwards."""
        return ("features", "image") if self.transposed else ("image", "features")

    def emit(
        self, computes: Role, like: ir.Value, known: dict[Role, ir.Value], *bias: ir.Value
    ) -> ir.Value:
        shape = torch_ir.shape_of(like)
        per_channel = [torch_ir.view(each, (1, shape[1], *[1] * (len(shape) - 2))) for each in bias]
        operands = (*(known[role] for role in operand_roles(computes)), *per_channel)
        if any(0 in torch_ir.shape_of(operand) for operand in operands):
            return torch_ir.zeros(like, operands[0])

        def per_axis(values: list[int]) -> tuple[int, ...]:
            return tuple(values * (len(shape) - 2) if len(values) == 1 else values)

        return ConvOp.in_logical_order(
            like,
            *operands,
            computes=computes,
            stride=per_axis(self.stride),
            dilation=per_axis(self.dilation),
            padding=per_axis(self.padding),
            groups=self.groups,
            epilogue=("add",) * len(bias),
            exact=1 if reaches_a_step(like) else None,
        ).emit()


def _forward(op: ir.Operation) -> None:
    x, w, bias, *settings = op.operands
    values = list(map(torch_ir.constant_of, settings))
    if torch_ir.name_of(op) != "aten.convolution":
        values[3:3] = False, [0]
    if len(torch_ir.shape_of(x)) != len(torch_ir.shape_of(w)):
        return
    geometry = _Geometry(*values)
    x_role, y_role = geometry.roles
    known: dict[Role, ir.Value] = {x_role: x, "filter": w}
    torch_ir.replace(op, geometry.emit(y_role, op.result, known, *filter(_is_given, [bias])))


def _backward(op: ir.Operation) -> None:
    dy, x, w, _, *settings, _ = op.operands
    geometry = _Geometry(*map(torch_ir.constant_of, settings))
    x_role, y_role = geometry.roles
    known: dict[Role, ir.Value] = {x_role: x, "filter": w, y_role: dy}
    dx, dw, db = op.results
    if any(dx.uses) and _is_given(dx):
        dx.replace_all_uses_with(geometry.emit(x_role, dx, known))
    if any(dw.uses) and _is_given(dw):
        dw.replace_all_uses_with(geometry.emit("filter", dw, known))
    if any(db.uses) and _is_given(db):
        axes = [axis for axis in range(len(torch_ir.shape_of(dy))) if axis != 1]
        db.replace_all_uses_with(
            torch_ir.emit("aten.sum.dim_IntList", torch_ir.type_of(db), dy, axes, False, None)
        )
