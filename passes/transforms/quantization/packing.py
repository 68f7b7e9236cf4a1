"""Rewrites a matmul by quantized weights as one that unpacks them itself."""

import math
from dataclasses import replace

from iree.compiler import ir

from stridewise.core.dtypes import F32, I32
from stridewise.core.permutation import Permutation
from stridewise.passes.ir import fp8, torch_ir
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.ir.terms import Term, constant, maximum, minimum, position, where
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.kernels.gemm.unpacking import PANEL, UnpackingOp, WordFormat
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.transforms.quantization.reading import Quantized
from stridewise.passes.transforms.rewriting import require

# A block is whole words. A longer one would gain little, and lengthen the chains of sums.
_SHORTEST_BLOCK, _LONGEST_BLOCK = 8, 128


def product_with_words(x: ir.Value, w: Quantized) -> ir.Value:
    """Emit the f32 product of a matrix by frozen weights, which are packed at load."""
    (k, columns), x = shape_of(w.codes), torch_ir.convert(x, F32)
    steps = [k // shape_of(each)[0] for each in w.tensors if shape_of(each)[0] > 1]
    block = math.gcd(_LONGEST_BLOCK, *steps or [round_up(k, 4 * _SHORTEST_BLOCK)])
    require(block >= _SHORTEST_BLOCK)
    if extra := -k % block:
        kind = torch_ir.with_shape(x, (shape_of(x)[0], k + extra))
        x = torch_ir.emit("aten.constant_pad_nd", kind, x, [0, extra], 0)
    element: str = dtype_of(w.codes)
    least = 0
    if not dtype_of(w.codes).is_float:
        least, most = map(int, w.limits)
        element = "uint4" if most - least < 16 else "uint8"
    # Words hold unsigned codes.
    w = replace(w, offset=w.offset - least)
    own = WordFormat(element, block, w.offset if w.zeros is None else None)
    layouts = tuple(map(Permutation.identity, (2, 4, 2)))
    operands, shape = (x, _words(w, own, least)), (shape_of(x)[0], columns)
    return UnpackingOp(operands=operands, layouts=layouts, shape=shape, **vars(own)).emit()


def _words(w: Quantized, own: WordFormat, least: int) -> ir.Value:
    """Emit the map that packs the weights. Steps and columns beyond theirs repeat the last."""
    (k, columns), tensors, dtype = shape_of(w.codes), Operands(), dtype_of(w.codes)
    panel, block, row, seat = map(position, range(4))
    column, first = minimum(panel * PANEL + seat, columns - 1), block * own.block

    def fetch(tensor: ir.Value, step: Term) -> Term:
        down, across = shape_of(tensor)
        return tensors.fetch(tensor, [step / (k // down), column / (columns // across)])

    word = constant(0, I32)
    for number in range(own.in_a_word):
        step = first + maximum(row - own.header, 0) * own.in_a_word + number
        code = fetch(w.codes, minimum(step, k - 1))
        code = fp8.encoded(code.widened(), dtype) if dtype.is_float else code.to(I32) - least
        word |= code << own.bits * number
    if w.zeros is not None:
        word = where(row.eq(1), (fetch(w.zeros, first).to(F32) + w.offset).bits_as(I32), word)
    scale = constant(w.factor, F32) * (1 if w.scales is None else fetch(w.scales, first).to(F32))
    shape = ceil_div(columns, PANEL), ceil_div(k, own.block), own.rows, PANEL
    return tensors.tabulate(where(row.eq(0), scale.bits_as(I32), word), shape)
