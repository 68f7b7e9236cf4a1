"""What one of IREE's own kernels reads, writes and computes, from its source IR."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import linalg

from stridewise.core.artifact import Dispatch
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.modules import parse_module
from stridewise.passes.ir.torch_ir import ELEMENT_TYPES

_BINDING = re.compile(r"binding\.subspan .*<(readonly|writeonly|readwrite):tensor<((?:\d+x)*)(\w+)")
_DTYPES = {element.replace("si", "i"): dtype for dtype, element in ELEMENT_TYPES.items()}
_ROLES = {"readonly": "input", "writeonly": "output", "readwrite": "updated"}
_ARITHMETIC = re.compile(r"math\.|arith\.(add|sub|mul|div|max|min|neg|cmp)\w*f$")
# A maximum, a subtraction, an exponential, a sum and a division.
_SOFTMAX_FLOPS = 5


@dataclass(frozen=True)
class StockKernel:
    dispatch: Dispatch
    # Of the tensors that it creates, as against those that it updates in place.
    new_bytes: int


def read_stock_kernel(name: str, source: str | None) -> StockKernel:
    if source is None:
        return StockKernel(Dispatch(name, "compute"), 0)
    operands = []
    for access, sizes, element in _BINDING.findall(source):
        shape = tuple(map(int, sizes.split("x")[:-1]))
        if element in _DTYPES:
            order = tuple(range(len(shape)))
            operands.append(TensorSpec(_ROLES[access], shape, _DTYPES[element], order))
    flops = sum(_flops(parse_module(source, name).operation))
    dispatch = Dispatch(
        name,
        "compute" if flops or re.search(r"linalg_ext\.(?!map_|gather)", source) else "copy",
        flops=flops,
        bytes=sum(spec.nbytes for spec in operands),
        operands=tuple(operands),
    )
    return StockKernel(dispatch, sum(s.nbytes for s in operands if s.name == _ROLES["writeonly"]))


def _flops(op: ir.Operation) -> Iterator[int]:
    children = [child.operation for region in op.regions for block in region for child in block]
    if op.name == "linalg.softmax":
        yield _SOFTMAX_FLOPS * math.prod(ir.ShapedType(op.operands[0].type).shape)
    elif op.name.startswith("linalg.") and children:
        if steps := sum(bool(_ARITHMETIC.match(child.name)) for child in children):
            yield steps * _iterations(op)
    else:
        for child in children:
            yield from _flops(child)


def _iterations(op: ir.Operation) -> int:
    """Each loop's extent is the size of an operand's axis that it alone indexes."""
    extents = {}
    for indexing, operand in zip(linalg.get_indexing_maps(op) or (), op.operands):
        for axis, index in enumerate(ir.AffineMapAttr(indexing).value.results):
            if re.fullmatch(r"d\d+", str(index)):
                extents[str(index)] = max(ir.ShapedType(operand.type).shape[axis], 1)
    return math.prod(extents.values())
