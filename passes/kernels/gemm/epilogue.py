"""The epilogue: the term that a GEMM applies to each accumulator before it stores the result.

Its operand 0 is the accumulator, and the others are elements of the GEMM's extra tensors.
"""

import functools
from collections.abc import Iterable, Sequence

from stridewise.passes.ir.builder import Builder, Value
from stridewise.passes.ir.evaluation import as_stored, with_lanes
from stridewise.passes.ir.terms import Term, walk


def apply_epilogue(
    b: Builder, epilogue: Term | None, total: Value, extras: Iterable[Value]
) -> Value:
    """Emit the epilogue on an accumulator. The store that follows rounds what this returns."""
    if epilogue is None:
        return total
    term, operands = _prepared(epilogue)
    given = total, *extras
    (value,) = b.evaluate([term], {each: given[each.number] for each in operands})
    return Value(with_lanes(value, total.lanes))


@functools.lru_cache(maxsize=64)
def _prepared(epilogue: Term) -> tuple[Term, Sequence[Term]]:
    """Return the term to emit for an epilogue, and the operands that it reads.

    This is cached, because a kernel emits its epilogue once for each register of a tile.
    """
    (term,) = as_stored([epilogue])
    return term, [each for each in walk([term]) if each.op == "operand"]
