"""Rewrite inference batch norm as a scale and a shift for each channel.

They apply to the convolution's result, not its filter. That costs one multiply for each output,
needs no pass over weights that are arguments, and does not round half-precision weights twice.
"""

from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import F32, F64
from stridewise.passes.ir import torch_ir
from stridewise.passes.transforms.rewriting import Rewriting, Rules, require

rules = Rules()


class FoldBatchNorm(Rewriting):
    """Rewrites batch norm as x * scale + shift, which `fuse-epilogues` fuses into a convolution.

    Scaling the result rather than the filter saves a pass over weights that are arguments, and
    keeps f16 and bf16 weights from being rounded twice. Frozen statistics are combined at load.
    """

    rules = rules


@rules("batch_norm")
def _composite(op: ir.Operation, *operands: Any) -> None:
    *tensors, training, momentum, eps, _ = operands
    require(not training and tensors[3] is not None)
    _fold(op, *tensors, momentum, eps)


@rules("_native_batch_norm_legit_no_training")
def _fold(op: ir.Operation, *operands: Any) -> None:
    x, weight, bias, mean, variance, _, eps = operands
    _, channels, *spatial = torch_ir.shape_of(x)
    wide = F64 if torch_ir.dtype_of(x) == F64 else F32
    kind = torch_ir.tensor_type([channels], wide)

    def scale_of() -> ir.Value:
        padded = torch_ir.emit("aten.add.Scalar", kind, torch_ir.convert(variance, wide), eps, 1)
        scale = torch_ir.emit("aten.rsqrt", kind, padded)
        if weight is None:
            return scale
        return torch_ir.emit("aten.mul.Tensor", kind, scale, torch_ir.convert(weight, wide))

    # The shift computes the scale again, so that both read only parameters, and share a launch.
    scale = scale_of()
    moved = torch_ir.emit("aten.mul.Tensor", kind, scale_of(), torch_ir.convert(mean, wide))
    if bias is None:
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
