"""`stridewise.conv`: the one op that every convolution and every gradient becomes."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from stridewise.passes.kernels.problem import ConvProblem, Role, Window, operand_roles
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.transforms import torch_ir

CONV = "stridewise.conv"


@dataclass(frozen=True)
class ConvOp:
    """Computes one of image, filter and features from the other two (see `ConvProblem`).

    The two come first among the operands, in that order, and the epilogue's tensors follow.
    Operands and result are typed in memory order, and `layouts` has an entry for each, the
    result's last. `padding` is the leading one; the shapes imply the trailing one.
    """

    computes: Role
    operands: tuple[ir.Value, ...]
    layouts: tuple[Permutation, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    groups: int
    epilogue: tuple[str, ...] = ()

    @classmethod
    def read(cls, op: ir.Operation) -> ConvOp:
        attributes = op.attributes
        layouts = tuple(Permutation(layout) for layout in attributes["layouts"])
        return cls(
            computes=attributes["computes"].value,
            operands=tuple(op.operands),
            layouts=layouts,
            shape=layouts[-1].inverse()(torch_ir.shape_of(op.result)),
            stride=tuple(attributes["stride"]),
            dilation=tuple(attributes["dilation"]),
            padding=tuple(attributes["padding"]),
            groups=attributes["groups"].value,
            epilogue=tuple(step.value for step in attributes["epilogue"]),
        )

    def emit(self) -> ir.Value:
        def integers(values: tuple[int, ...]) -> ir.Attribute:
            return ir.DenseI64ArrayAttr.get(list(values))

        return torch_ir.emit(
            "operator",
            torch_ir.with_shape(self.operands[0], self.layouts[-1](self.shape)),
            *self.operands,
            name=ir.StringAttr.get(CONV),
            computes=ir.StringAttr.get(self.computes),
            layouts=ir.ArrayAttr.get([integers(layout.axes) for layout in self.layouts]),
            stride=integers(self.stride),
            dilation=integers(self.dilation),
            padding=integers(self.padding),
            groups=ir.IntegerAttr.get(ir.IntegerType.get_signless(64), self.groups),
            epilogue=ir.ArrayAttr.get([ir.StringAttr.get(step) for step in self.epilogue]),
        )

    def problem(self) -> ConvProblem:
        dtype = torch_ir.dtype_of(self.operands[0])
        extras = [f"extra{index}" for index in range(len(self.operands) - 2)]
        names = [*operand_roles(self.computes), *extras]
        specs: dict[str, TensorSpec] = {
            name: TensorSpec(name, layout.inverse()(torch_ir.shape_of(value)), dtype, layout.axes)
            for name, value, layout in zip(names, self.operands, self.layouts)
        }
        specs[self.computes] = TensorSpec(self.computes, self.shape, dtype, self.layouts[-1].axes)
        image, filter, features = specs["image"], specs["filter"], specs["features"]
        sizes = (image.shape[2:], filter.shape[2:], features.shape[2:])
        windows = tuple(map(Window, *sizes, self.stride, self.dilation, self.padding))
        return ConvProblem(
            self.computes,
            image,
            filter,
            features,
            windows,
            self.groups,
            self.epilogue,
            tuple(specs[name] for name in extras),
        )
