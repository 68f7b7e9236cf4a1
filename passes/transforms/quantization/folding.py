"""Fold quantize and dequantize ops into integer GEMMs, and into matmuls by packed weights."""

from contextlib import suppress
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import I32, KERNEL_FLOATS, DType
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import dtype_of, name_of
from stridewise.passes.kernels.elementwise.reading import CASTS
from stridewise.passes.kernels.gemm.op import ConvOp, GemmOp
from stridewise.passes.transforms.normalize_convs import CONVOLUTIONS, convolution_rules
from stridewise.passes.transforms.normalize_matmuls import MATMULS, matmul_of
from stridewise.passes.transforms.quantization.arithmetic import plus
from stridewise.passes.transforms.quantization.packing import product_with_words
from stridewise.passes.transforms.quantization.products import as_signed, product_of_codes
from stridewise.passes.transforms.quantization.reading import quantized
from stridewise.passes.transforms.quantization.rounding import Rounding
from stridewise.passes.transforms.rewriting import (
    Context,
    NoMatchError,
    Rewriting,
    Rules,
    give,
    require,
)

rules = Rules()


class FoldQuantization(Rewriting):
    """Matches ATen's plain arithmetic, which is what every front end's quantization comes to.

    Without it a quantized model is still right, but runs in floats.
    """

    rules, is_optional = rules, True


@rules(*CASTS, context=True)
def _quantize(context: Context, op: ir.Operation, x: Any, *_: object) -> None:
    require(torch_ir.is_tensor(op.result))
    rounding, source = Rounding.before(x, dtype_of(op.result))
    give(op.result, rounding.applied(source, context.compilation.target.has_vnni))


@rules(*CONVOLUTIONS, context=True)
def _convolution(context: Context, op: ir.Operation, *given: Any) -> None:
    require(torch_ir.is_tensor(op.result) and quantized(given[1]))
    folding = convolution_rules(partial(_folded, context, dtype_of(op.result)))
    folding[name_of(op)].rewrite(op, *given)


@rules(*MATMULS, context=True)
def _matmul(context: Context, op: ir.Operation, *given: Any) -> None:
    require(torch_ir.is_tensor(op.result) and quantized(given[:3][-1]))
    give(op.result, _folded(context, dtype_of(op.result), matmul_of(op, *given)))


def _folded(context: Context, dtype: DType, gemm: GemmOp) -> ir.Value:
    require(dtype in (*KERNEL_FLOATS, I32))
    total = _product(context, dtype, gemm)
    for bias in gemm.operands[2:]:
        total = plus(total, bias)
    return total


def _product(context: Context, dtype: DType, gemm: GemmOp) -> ir.Value:
    is_conv = isinstance(gemm, ConvOp)
    inputs, weights = gemm.operands[:2][:: -1 if getattr(gemm, "computes", "") == "image" else 1]
    x, w, is_frozen = quantized(inputs), quantized(weights), weights in context.constants
    require(w)
    assert w
    # In attention, the sums that two zero points need would cost more than integers save.
    is_batched = not is_conv and len(gemm.shape) == 3
    if x and not (is_batched and dtype.is_float and x.is_shifted and w.is_shifted):
        with suppress(NoMatchError):
            return product_of_codes(gemm, x, as_signed(w) if is_frozen else w, dtype)
    require(is_frozen and dtype.is_float and not (is_conv or is_batched))
    return product_with_words(inputs, w)
