"""FlashAttention kernels, forward and backward, which never write the scores to memory.

The forward pass computes the following, where `*` is elementwise:

    S = scale * Q K^T + mask
    P = exp(S - m) / l    with the row maximum m = rowmax(S) and the row sum l = rowsum(exp(S - m))
    O = P V

It takes the keys a tile at a time, with an online softmax: whenever m grows, l and the accumulators
of O are rescaled by exp(m_old - m). O is divided by l once, at the end.

The backward pass is given dO, the tensor named "gradient", and delta = rowsum(dO * O), which the
papers call D. It recomputes S and P tile by tile:

    dP = dO V^T
    dS = P * (dP - delta)
    dQ = scale * dS K
    dK = scale * dS^T Q
    dV = P^T dO

dQ has a kernel of its own, so nothing is atomic, and the two kernels do seven GEMMs. dQ is linear
in P, so that kernel runs the online softmax too, and leaves the logsumexp for the other. The
forward pass thus saves nothing but O.

Dropout zeroes elements of P, after they have been added to l, and the same elements of dP.
"""

import itertools
import math
from collections.abc import Sequence

from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index
from stridewise.passes.targets.gpu.attention_softmax import (
    FACTOR,
    OnlineSoftmax,
    PerQuery,
    any_is_huge,
    apply_factor,
    exponential,
)
from stridewise.passes.targets.gpu.attention_tiles import Tiled
from stridewise.passes.targets.gpu.attention_warps import SharedRows, Values


def forward(t: Tiled) -> None:
    """Emit O = softmax(S) V for one tile of queries.

    Where matmuls are asynchronous, a step starts its own scores and then the previous step's P V.
    The softmax runs under the latter, as in FlashAttention-3.
    """
    w, tile, state = t.w, t.tiles.tile, Values()
    q, (k, v) = t.load_own("query"), map(t.allocate_stages, ("key", "value"))
    softmax = OnlineSoftmax(w, state)
    _put(state, "O", _zeros(t, v))
    for step in t.steps(state, {"key": k, "value": v}, "value" if w.is_async else None):
        products, acc = w.product(q, k, step.stage * tile), _part(state, "O")
        if earlier := _part(state, "P"):
            acc = w.accumulate(acc, earlier, v, (1 - step.stage) * tile)
        p, rescales = softmax.step(t.scores(w.wait(products, int(bool(earlier))), step))
        acc = _rescaled(t, w.wait(acc), rescales) if earlier or not w.is_async else acc
        weights = w.as_operand(t.dropped(p, step.first))
        if w.is_async:
            _put(state, "P", weights)
        else:
            acc = w.accumulate(acc, weights, v, step.stage * tile)
        _put(state, "O", acc)
    acc = _part(state, "O")
    if w.is_async:
        acc = w.wait(w.accumulate(acc, _part(state, "P"), v, t.last_stage * tile))
    t.write("result", acc, _quotients(t, _gain(t), softmax.totals()))


def backward_dq(t: Tiled) -> None:
    """Emit dQ = scale * dS K for one tile of queries, and store their statistics."""
    b, w, state = t.b, t.w, Values()
    (q, do), (k, v) = (
        map(t.load_own, ("query", "gradient")),
        map(t.allocate_stages, ("key", "value")),
    )
    deltas, softmax = [t.read("delta", at, 0) for at in t.own], OnlineSoftmax(w, state)
    _put(state, "dQ", _zeros(t, k))
    for step in t.steps(state, {"key": k, "value": v}):
        row = step.stage * t.tiles.tile
        products, dp = w.product(q, k, row), w.product(do, v, row)
        p, rescales = softmax.step(t.scores(w.wait(products, 1), step))
        acc, dp = _rescaled(t, _part(state, "dQ"), rescales), t.dropped(w.wait(dp), step.first)
        ds = w.as_operand({at: _d_score(t, p[at], dp[at], deltas[at[0]]) for at in p})
        _put(state, "dQ", w.wait(w.accumulate(acc, ds, k, row)))
    totals, saved = softmax.totals(), t.rows("statistics")
    # A query beyond the last gets no weight, so that the other kernel need not look for the edge.
    absent = b.constant(math.inf), b.constant(0), b.constant(0)
    for at, known in zip(t.own, softmax.for_gradients(totals, deltas)):
        with b.when(b.less(w.other[0], 1)):
            for field, pair in enumerate(zip(known, absent)):
                value = b.select(b.less(at, t.problem.sizes["q"]), *pair)
                b.store(value, saved.buffer, saved.at(field, at))
    t.write("query gradient", _part(state, "dQ"), _quotients(t, t.problem.scale, totals))


def backward_dk_dv(t: Tiled) -> None:
    """Emit dV = P^T dO and dK = scale * dS^T Q for one tile of keys.

    The rows are keys here, so the matrices are the transposes. Under grouped-query attention it
    accumulates over all the query heads that share this head of keys and values.
    """
    b, w, state, head = t.b, t.w, Values(), t.head[-1]
    (k, v), (q, do) = (
        map(t.load_own, ("key", "value")),
        map(t.allocate_stages, ("query", "gradient")),
    )
    _put(state, "dK", _zeros(t, q))
    _put(state, "dV", _zeros(t, do))
    for member in b.loop(0, t.problem.group, state):
        t.head[-1] = head + member
        for step in t.steps(state, {"query": q, "gradient": do}):
            row = step.stage * t.tiles.tile
            products, dp = w.product(k, q, row), w.product(v, do, row)
            bases, deltas = (_of_queries(t, name, step.first) for name in ("logsumexp", "delta"))
            p = _weights(t, t.scores(w.wait(products, 1), step), bases, step.first)
            dv = w.accumulate(_part(state, "dV"), w.as_operand(t.dropped(p, step.first)), do, row)
            dp = t.dropped(w.wait(dp, 1), step.first)
            ds = w.as_operand({at: _d_score(t, p[at], dp[at], deltas[at[1]]) for at in p})
            _put(state, "dK", w.wait(w.accumulate(_part(state, "dK"), ds, q, row)))
            _put(state, "dV", w.wait(dv))
    t.head[-1] = head
    t.write("key gradient", _part(state, "dK"), [b.constant(t.problem.scale)] * len(t.own))
    t.write("value gradient", _part(state, "dV"), [b.constant(_gain(t))] * len(t.own))


def _of_queries(t: Tiled, name: str, first: Index) -> list[Value]:
    """Load one of the statistics for each of this lane's columns."""
    saved, field = t.rows("statistics"), PerQuery._fields.index(name)
    places = t.others(first)[:: saved.buffer.width]
    return [value for at in places for value in t.b.read(saved.buffer, saved.at(field, at))]


def _weights(t: Tiled, scores: Values, bases: Sequence[Value], first: Index) -> Values:
    """Return a tile of P^T from its scores, and from the logsumexp of each column."""
    b, points = t.b, [at for at in scores if at != FACTOR]
    scores |= {("base", j): base for j, base in enumerate(bases)}
    with b.when(any_is_huge(t.w, bases), scores):
        exact = {at: scores[at] for at in (*points, FACTOR)}
        apply_factor(t.w, exact)
        scores |= exact | {at: b.sub(exact[at], bases[at[1]]) for at in points}
        scores |= {("base", j): rest for j, rest in enumerate(_of_queries(t, "remainder", first))}
    return {at: exponential(t.w, scores, at, scores["base", at[1]]) for at in points}


def _d_score(t: Tiled, p: Value, dp: Value, delta: Value) -> Value:
    """Return one element of dS, from one of dP that dropout has not yet scaled."""
    b = t.b
    return Value(b.mul(p, b.sub(b.mul(dp, b.constant(_gain(t))), delta)))


def _gain(t: Tiled) -> float:
    return 1 / (1 - t.problem.dropout)


def _quotients(t: Tiled, dividend: float, totals: Sequence[Value]) -> list[Value]:
    """Return `dividend` / l for each row. In a `safe` problem it is 0 for a fully masked row."""
    b, zero = t.b, t.b.constant(0)
    return [
        b.select(t.problem.safe and b.equal(total, zero), zero, b.div(b.constant(dividend), total))
        for total in totals
    ]


def _zeros(t: Tiled, like: SharedRows) -> Values:
    """Return zeroed accumulators for a matrix that has the head dimension of `like`."""
    counts = len(t.own), len(t.others(0, like.columns))
    return dict.fromkeys(itertools.product(*map(range, counts)), t.b.constant(0))


def _rescaled(t: Tiled, acc: Values, rescales: Sequence[Value]) -> Values:
    return {at: t.b.mul(value, rescales[at[0]]) for at, value in acc.items()}


def _put(state: Values, name: str, matrix: Values) -> None:
    state |= {(name, at): value for at, value in matrix.items()}


def _part(state: Values, name: str) -> Values:
    return {at: value for (own, at), value in state.items() if own == name}
