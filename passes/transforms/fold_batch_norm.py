"""Inference batch norm becomes a scale and a shift for each channel."""

from contextlib import suppress

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.transforms.base import Compilation, Pass

_INFERENCE = "aten._native_batch_norm_legit_no_training"


class FoldBatchNorm(Pass):
    """`fuse-epilogues` then joins both to the convolution before them.

    Scaling the result rather than the filter keeps weights that are arguments out of a further
    pass, and half-precision ones from being rounded twice. Frozen statistics are combined at load.
    """

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in torch_ir.find(module, _INFERENCE, "aten.batch_norm"):
            with suppress(torch_ir.NotConstantError), torch_ir.before(op):
                _fold(op)
        torch_ir.erase_dead_ops(module)


def _fold(op: ir.Operation) -> None:
    x, weight, bias, mean, variance, *settings = op.operands
    if torch_ir.name_of(op) != _INFERENCE and torch_ir.constant_of(settings.pop(0)):
        return
    if not torch_ir.is_tensor(x) or torch_ir.is_none(mean):
        return
    _, channels, *spatial = torch_ir.shape_of(x)
    wide = "float64" if torch_ir.dtype_of(x) == "float64" else "float32"
    kind = torch_ir.tensor_type([channels], wide)
    padded = torch_ir.emit(
        "aten.add.Scalar", kind, torch_ir.convert(variance, wide), settings[1], 1
    )
    scale = torch_ir.emit("aten.rsqrt", kind, padded)
    if not torch_ir.is_none(weight):
        scale = torch_ir.emit("aten.mul.Tensor", kind, scale, torch_ir.convert(weight, wide))
    moved = torch_ir.emit("aten.mul.Tensor", kind, scale, torch_ir.convert(mean, wide))
    if torch_ir.is_none(bias):
        shift = torch_ir.emit("aten.neg", kind, moved)
    else:
        shift = torch_ir.emit("aten.sub.Tensor", kind, torch_ir.convert(bias, wide), moved, 1)
    scale, shift = (torch_ir.view(v, (1, channels, *[1] * len(spatial))) for v in (scale, shift))
    whole = torch_ir.tensor_type(torch_ir.shape_of(x), wide)
    y = torch_ir.emit("aten.mul.Tensor", whole, torch_ir.convert(x, wide), scale)
    y = torch_ir.emit("aten.add.Tensor", whole, y, shift, 1)
    result, *unused_statistics = op.results
    result.replace_all_uses_with(torch_ir.convert(y, torch_ir.dtype_of(x)))
    for value in unused_statistics:
        if any(value.uses):
            like = torch_ir.convert(mean, torch_ir.dtype_of(value))
            value.replace_all_uses_with(torch_ir.zeros(value, like))
