"""The arithmetic between attention's matmuls, on the part of a tile that one lane holds.

Scores come with a *factor*, which their exponential still has to apply. That is the softmax's
scale, unless a mask has been added. It costs nothing there, since it joins the subtraction of the
maximum.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from iree.compiler.dialects import arith

from stridewise.core.dtypes import F32
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.terms import operand, where
from stridewise.passes.kernels.elementwise.functions import log
from stridewise.passes.targets.gpu.attention_warps import Values, Warp

FACTOR = "factor"
# From here on, the rounding of a score would show in its exponential. Only a mask or an outlier
# gets so far, and the exact steps for them lie in branches.
_HUGE = 2.0**12


class PerQuery(NamedTuple):
    """What the kernel for dK and dV needs of a query. P is exp(S - logsumexp - remainder).

    The remainder is 0, unless the row's maximum is so huge that it would swallow log(l).
    """

    logsumexp: Value
    delta: Value
    remainder: Value


class OnlineSoftmax:
    """Each row's running maximum m and sum l. They live in `state`, which a loop carries."""

    def __init__(self, warp: Warp, state: Values) -> None:
        self._w, self._state = warp, state
        self._rows = range(warp.tiles.bands * len(warp.own))
        for name, start in ("row_max", -math.inf), ("row_sum", 0):
            state |= dict.fromkeys(((name, i) for i in self._rows), warp.b.constant(start))

    def step(self, scores: Values) -> tuple[Values, list[Value]]:
        """Take in one tile of scores.

        Return the unnormalized P = exp(S - m), and for each row the factor exp(m_old - m) that
        rescales what was accumulated before. A lane's row sum covers only its own columns.
        """
        w, b, state = self._w, self._w.b, self._state
        rows = [[at for at in scores if at != FACTOR and at[0] == i] for i in self._rows]
        tops = w.across_rows([reduce(maximum, (scores[at] for at in r)) for r in rows], maximum)
        olds = [state["row_max", i] for i in self._rows]
        news = [maximum(old, b.mul(top, scores[FACTOR])) for old, top in zip(olds, tops)]
        bases = list(map(self._finite, news))
        with b.when(any_is_huge(w, bases), scores):
            apply_factor(w, scores)
        p = {at: exponential(w, scores, at, bases[i]) for i in self._rows for at in rows[i]}
        rescales = [w.exp(b.sub(old, base)) for old, base in zip(olds, bases)]
        for i in self._rows:
            total = b.fma(state["row_sum", i], rescales[i], reduce(b.add, map(p.get, rows[i])))
            state["row_max", i], state["row_sum", i] = news[i], total
        return p, rescales

    def totals(self) -> list[Value]:
        """Return each row's whole sum l."""
        return self._w.across_rows([self._state["row_sum", i] for i in self._rows], self._w.b.add)

    def for_gradients(self, totals: Sequence[Value], deltas: Sequence[Value]) -> list[PerQuery]:
        """Return each row's statistics, in which an empty row has a logsumexp of infinity."""
        b, (top, total) = self._w.b, (operand(n, F32) for n in range(2))
        rest, is_huge = log(total) * self._w.unit, abs(top) > _HUGE
        whole = where(total.eq(0), math.inf, where(is_huge, top, top + rest))
        terms = whole, where(is_huge & (total > 0), rest, 0)
        maxima = (self._finite(self._state["row_max", i]) for i in self._rows)
        found = (b.evaluate(terms, dict(zip((top, total), pair))) for pair in zip(maxima, totals))
        return [PerQuery(own[0], delta, own[1]) for own, delta in zip(found, deltas)]

    def _finite(self, row_max: Value) -> Value:
        """Replace a row maximum of -inf by 0, so that a fully masked row gives P = 0, not NaN."""
        b = self._w.b
        return Value(b.select(b.equal(row_max, b.constant(-math.inf)), b.constant(0), row_max))


def any_is_huge(warp: Warp, values: Sequence[Value]) -> Value:
    """Emit whether any of these row maxima calls for the exact steps."""
    b = warp.b
    return Value(b.below(b.constant(_HUGE), reduce(maximum, map(b.abs, values))))


def apply_factor(warp: Warp, scores: Values) -> None:
    """Multiply the scores by their factor now."""
    factor = scores[FACTOR]
    scores |= {at: warp.b.mul(each, factor) for at, each in scores.items() if at != FACTOR}
    scores[FACTOR] = warp.b.constant(1)


def exponential(warp: Warp, scores: Values, at: object, base: Value) -> Value:
    """Emit exp(score - base) for one of the scores."""
    return warp.exp(warp.b.fma(scores[at], scores[FACTOR], Value(arith.negf(base))))


def in_units(warp: Warp, mask: Value) -> Value:
    """Return a mask's entry times `warp.unit`. The lowest floats, which would overflow, stay."""
    b = warp.b
    if warp.unit == 1:
        return mask
    return Value(b.fma(maximum(mask, b.constant(-1e30)), b.constant(warp.unit - 1), mask))


def maximum(a: Value, b: Value) -> Value:
    """Emit a maximum that ignores NaN. A NaN score still reaches the result, through P."""
    return Value(arith.maxnumf(a, b))
