"""The random words of `stridewise.random_bits`, for kernels that draw them in place."""

from collections.abc import Sequence

from iree.compiler import ir

from stridewise.core.dtypes import I32
from stridewise.passes.ir.builder import Builder, Value
from stridewise.passes.ir.terms import operand, where
from stridewise.passes.signatures.random_math import least_kept, word_at

_GIVEN = [operand(number, I32) for number in range(4)]
_word = word_at(_GIVEN[:2], _GIVEN[2], _GIVEN[3], where)


def emit_kept(
    b: Builder, seed: Sequence[ir.Value], row: ir.Value, column: ir.Value, chance: float
) -> Value:
    """Emit whether dropout keeps an element. `row` and `column` are i32, or vectors of them."""
    known = dict(zip(_GIVEN, (*seed, row, column)))
    return b.evaluate([_word >= least_kept(chance)], known)[0]
