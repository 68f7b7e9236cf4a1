"""A plot of samples in the order in which they were taken, which shows drift and stalls."""

from textual.content import Content

from stridewise.runtime_bench.profiles import units
from stridewise.tui.themes import MUTED
from stridewise.tui.widgets.sample_plot import SamplePlot, axis

_BLANK_BRAILLE = 0x2800
# The bit of each dot in a braille cell, by row and then column.
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_LABEL_WIDTH = 8


class SampleSequence(SamplePlot):
    """A scatter plot of time against sample number, drawn with braille dots."""

    BORDER_TITLE = "Samples in order"

    def plot(self, width: int, height: int) -> list[Content]:
        columns, rows = width - _LABEL_WIDTH - 1, height - 1
        low, high = min(self.samples), max(self.samples)
        cells = [[_BLANK_BRAILLE] * columns for _ in range(rows)]
        for number, sample in enumerate(self.samples):
            x = number * (2 * columns - 1) // max(len(self.samples) - 1, 1)
            y = round((high - sample) / (high - low or 1) * (4 * rows - 1))
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
        labels = {rows - 1: units.duration(low), 0: units.duration(high)}
        lines = [
            Content.assemble(
                (f"{labels.get(y, ''):>{_LABEL_WIDTH - 1}} {'┤' if y in labels else '│'}", MUTED),
                ("".join(map(chr, row)).replace(chr(_BLANK_BRAILLE), " "), f"bold {self.colour}"),
            )
            for y, row in enumerate(cells)
        ]
        count = units.counted(len(self.samples), "sample")
        return [*lines, axis(" " * (_LABEL_WIDTH + 1) + "1", count, width)]
