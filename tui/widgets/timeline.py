"""A call's launches in order, with a lane for each module."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.results import ON_THE_HOST, CaseResult, timeline_of
from stridewise.tui.cells import plain
from stridewise.tui.tables.kernels import KernelRow
from stridewise.tui.themes import COMPUTE, COPY, DOUBTFUL, FAINT, MUTED

# The marks differ in shape as well as in colour, for NO_COLOR.
_MARKS = {
    "forward": ("█", COMPUTE),
    "backward": ("▄", "$secondary"),
    "copy": ("═", COPY),
    "torch": ("▒", DOUBTFUL),
    "host": ("░", MUTED),
}
_FEWEST_LANES, _WIDEST_NAME, _SHARE_WIDTH, _TICK_WIDTH = 8, 32, 6, 14


class _Stretch(NamedTuple):
    start: float
    length: float
    kind: str


class Timeline(Widget):
    """A chart of one call, with a lane for each module, and one for the host in the gaps."""

    def __init__(self, case: CaseResult, rows: Sequence[KernelRow]) -> None:
        super().__init__()
        recording, self._lanes = timeline_of(case), defaultdict[str, list[_Stretch]](list)
        timed = [rows[span.row] for span in recording.spans]
        deepest = max((len(row.branch) for row in timed), default=0)
        enough = (
            n for n in range(1, deepest) if len({_lane(r, n) for r in timed}) >= _FEWEST_LANES
        )
        depth = next(enough, deepest)
        for gap in recording.gaps if case.recording else ():
            self._lanes[ON_THE_HOST].append(_Stretch(*gap, "host"))
        for span, row in zip(recording.spans, timed):
            stretch = _Stretch(span.start_us, span.length_us, _kind(row))
            self._lanes[_lane(row, depth)].append(stretch)
        self._total = sum(each.length for lane in self._lanes.values() for each in lane)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        """Return a line for each lane, plus those of the axis and the legend."""
        return len(self._lanes) + 3

    def render(self) -> Content:
        """Draw the time axis, each lane with its share of the time, and the legend."""
        if not self._lanes:
            return plain("No launch was timed.", MUTED)
        left = min(max(map(len, self._lanes)), _WIDEST_NAME, self.size.width // 4) + 1
        width = max(self.size.width - left - _SHARE_WIDTH, 1)
        ticks = range(0, width - _TICK_WIDTH // 2, _TICK_WIDTH)
        axis = "".join(
            f"▏{units.duration(at / width * self._total) if at else 0}".ljust(_TICK_WIDTH)
            for at in ticks
        )
        lines = [Content.styled(" " * left + axis, MUTED)]
        for name, launches in self._lanes.items():
            share = units.percent(sum(each.length for each in launches) / self._total).rjust(
                _SHARE_WIDTH
            )
            label = plain(name).truncate(left - 1, ellipsis=True, pad=True)
            lines.append(Content.assemble(label, " ", self._strip(launches, width), share))
        shown = {each.kind for launches in self._lanes.values() for each in launches}
        legend = (
            Content.assemble(mark, (f" {kind}", MUTED))
            for kind, mark in _MARKS.items()
            if kind in shown
        )
        return Content("\n").join([*lines, Content(), Content("   ").join(legend)])

    def _strip(self, launches: Sequence[_Stretch], width: int) -> Content:
        """Draw one lane, in which each cell shows the launch that fills most of it."""
        filled = [(0.0, ("·", FAINT))] * width
        for start, length, kind in launches:
            first, last = (at / self._total * width for at in (start, start + length))
            for cell in range(int(first), min(math.ceil(last), width)):
                part = min(last, cell + 1) - max(first, cell)
                filled[cell] = max(filled[cell], (part, _MARKS[kind]))
        return Content.assemble(*(mark for _, mark in filled))


def _lane(row: KernelRow, depth: int) -> str:
    if row.kind == "host":
        return ON_THE_HOST
    return ".".join((row.dispatch.module or "no module").split(".")[:depth])


def _kind(row: KernelRow) -> str:
    if row.kind != "compute":
        return row.kind
    return "backward" if row.result.phase == "backward" else "forward"
