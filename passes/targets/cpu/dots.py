"""The two inner loops of CPU kernels that have few rows: dot products, and sums of scaled rows.

Both read their large operand once, in place, with vectors along its contiguous axis.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.view import View


def dot_products(
    b: CpuBuilder,
    rows: Sequence[View],
    columns: Sequence[View],
    axis: str,
    length: int,
    ahead: Mapping[int, int] | None = None,
) -> list[Value]:
    """Return a vector for each row, whose lane n is its dot product with column n along `axis`.

    There is a column for each lane. `ahead` says how far beyond some of them to prefetch.
    """

    def load(view: View, at: Index, count: int) -> Value:
        value = view.at({axis: at}).load(b, axis, count)
        return b.select(count == b.lanes or b.mask(count, b.lanes), value, b.like(value, 0))

    sums: dict[tuple[int, int], Value] = {}
    together = min(b.lanes, 1 << (b.accumulators // len(rows)).bit_length() - 1)
    for first in range(0, b.lanes, together):
        taken = range(first, first + together)
        tile = dict.fromkeys(itertools.product(range(len(rows)), taken), b.constant(0, b.lanes))

        def step(at: Index, count: int, tile: dict[Any, Value] = tile) -> None:
            left = [load(row, at, count) for row in rows]
            for n in dict.fromkeys(n for _, n in tile):
                right = load(columns[n], at, count)
                tile |= {(m, n): b.fma(each, right, tile[m, n]) for m, each in enumerate(left)}

        for at in b.loop(0, length - length % b.lanes, tile, b.lanes):
            for n, distance in (ahead or {}).items():
                if n in taken:
                    b.prefetch(columns[n].buffer, columns[n].at({axis: at}).offset + distance)
            step(at, b.lanes)
        if rest := length % b.lanes:
            step(length - rest, rest)
        sums |= tile
    return [_lane_sums(b, [sums[m, n] for n in range(b.lanes)]) for m in range(len(rows))]


def _lane_sums(b: CpuBuilder, vectors: Sequence[Value]) -> Value:
    """Return a vector of each vector's sum. Every round halves both the vectors and their terms."""
    while len(vectors) > 1:
        halves = [range(start, 2 * b.lanes, 2) for start in (0, 1)]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [b.add(*(b.shuffle(*pair, half) for half in halves)) for pair in pairs]
    return vectors[0]


def add_scaled_rows(
    b: CpuBuilder,
    factors: Sequence[Sequence[Value]],
    rows: Sequence[View],
    totals: Sequence[View],
    axis: str,
    length: Index,
    ahead: int = 0,
) -> None:
    """Add `factors[m][n] * rows[n]` to each `totals[m]`, which is padded scratch along `axis`.

    It prefetches what lies `ahead` elements beyond each row.
    """
    factors = [[b.broadcast(each, b.lanes) for each in own] for own in factors]
    for at, count in b.pieces(length, b.lanes):
        for row in rows if ahead else ():
            b.prefetch(row.buffer, row.at({axis: at}).offset + ahead)
        loaded = [row.at({axis: at}).load(b, axis, count) for row in rows]
        for own, total in zip(factors, (each.at({axis: at}) for each in totals)):
            value = total.load(b, axis, b.lanes)
            for factor, row in zip(own, loaded):
                value = b.fma(factor, row, value)
            total.store(b, value, axis, b.lanes)
