"""Brings the next block into the cache a little at a time, while this one is multiplied."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from stridewise.passes.ir.index import Index, ceil_div, unflatten
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.view import View

LINE_BYTES = 64
# This many cache lines share one address computation.
_BURST = 8


@dataclass(frozen=True)
class Upcoming:
    """A block that will be read soon: `spans` elements along each axis of `view`."""

    view: View
    spans: Mapping[str, int]

    def fetch_part(self, b: CpuBuilder, part: Index, parts: int) -> None:
        """Prefetch share number `part` of the block's cache lines, out of `parts` equal shares."""
        view, run, rows = self.view, 1, {}
        for axis in sorted(self.spans, key=view.distance):
            if view.stride(axis) == run:
                run *= self.spans[axis]
            elif self.spans[axis] > 1:
                rows[axis] = self.spans[axis]
        line = LINE_BYTES // view.buffer.dtype.itemsize
        lines = ceil_div(run, line)
        burst = min(_BURST, lines, ceil_div(lines * math.prod(rows.values()), parts))
        counts = [*reversed(rows.values()), ceil_div(lines, burst)]
        each = ceil_div(math.prod(counts), parts)
        first = b.min(part * each, math.prod(counts))
        for number in b.loop(first, b.min(first + each, math.prod(counts))):
            *row, piece = unflatten(number, counts)
            start = view.at(dict(zip(reversed(rows), row))).shifted(piece * burst * line)
            for offset in range(0, burst * line, line):
                b.prefetch(view.buffer, start.offset + offset)
