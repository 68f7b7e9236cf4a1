"""An op that IREE computes in place gets a copy of its own to change.

Otherwise IREE would overwrite a tensor that other ops still read.
"""

import re

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from stridewise.passes.ir import torch_ir
from stridewise.passes.transforms.base import Compilation, Pass

_IN_PLACE = re.compile(r"aten\._?(\w*scatter|\w*index_put|index_add|index_copy)")
_VIEWS = ("aten.slice.Tensor", "aten.select.int", "aten.view", "aten.permute")
_TAKE_ONLY_A_SHAPE = ("aten.copy", "aten.full_like")


class CopyBeforeUpdates(Pass):
    """Copies the tensor that a scatter or an indexed update changes.

    IREE drops its own copy if the update is the last use of a tensor. It then moves the write ahead
    of earlier reads, or into a kernel that is still reading.
    """

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in filter(_is_in_place, torch_ir.operations(module)):
            if torch_ir.is_tensor(base := op.operands[0]) and not _is_private(base):
                with torch_ir.before(op):
                    op.operands[0] = _lasting_copy(base)


def _is_in_place(op: ir.Operation) -> bool:
    return _IN_PLACE.match(torch_ir.name_of(op)) is not None


def _is_private(base: ir.Value) -> bool:
    """Return whether a tensor is already a copy that only one op reads.

    Updates that fill one tensor piece by piece share the first one's copy.
    """
    maker = None if isinstance(base.owner, ir.Block) else base.owner.operation
    return maker is not None and (_is_in_place(maker) or _is_copy(maker)) and _reads(base) == 1


def _is_copy(op: ir.Operation) -> bool:
    """Return whether `op` gives a copy that an earlier run of this pass made."""
    converts = op.name == "torch_c.from_builtin_tensor"
    return converts and torch_ir.producer(op.operands[0], "linalg.generic") is not None


def _reads(value: ir.Value) -> int:
    """Count the ops that read a tensor's data, directly or through view ops."""
    count = 0
    for use in value.uses:
        name = torch_ir.name_of(use.owner.operation)
        if name in _VIEWS:
            count += _reads(use.owner.result)
        else:
            count += name not in _TAKE_ONLY_A_SHAPE or use.operand_number > 0
    return count


def _lasting_copy(value: ir.Value) -> ir.Value:
    """Emit a copy that IREE cannot fold away: it ORs the bits with a zero hidden from IREE."""
    source = torch_ir.to_builtin(value)
    shape, element = source.type.shape, source.type.element_type
    bits = ir.IntegerType.get_signless(element.width)
    zero = ir.Operation.create("util.optimization_barrier", [bits], [arith.constant(bits, 0)])
    maps = [ir.AffineMap.get_identity(len(shape))] * 2

    def element_of_copy(item: ir.Value, _: ir.Value) -> ir.Value:
        return arith.bitcast(element, arith.ori(arith.bitcast(bits, item), zero.result))

    copy = tensor.empty(shape, element)
    loops = linalg.generic([source], [copy], maps, ["parallel"] * len(shape))
    return torch_ir.from_builtin(loops(element_of_copy), torch_ir.type_of(value))
