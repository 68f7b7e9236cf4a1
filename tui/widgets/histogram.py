"""A plot of how the samples of a timing are distributed."""

import math
from collections import Counter

from textual.content import Content

from stridewise.runtime_bench.profiles import units
from stridewise.tui.widgets.sample_plot import SamplePlot, axis

_EIGHTHS = " ▁▂▃▄▅▆▇█"


class Histogram(SamplePlot):
    """A histogram of a timing's samples, drawn with block characters."""

    BORDER_TITLE = "Histogram"

    def plot(self, width: int, height: int) -> list[Content]:
        ordered = sorted(self.samples)
        low, median = ordered[0], ordered[len(ordered) // 2]
        # One stall would squeeze the rest into a single bar, so the last bar takes the far tail.
        high = min(ordered[-1], max(ordered[len(ordered) * 19 // 20], 2 * median))
        bins = min(width, max(len(ordered) // 2, 8), 24)
        step = (high - low) / bins or 1
        counts = Counter(int(min((sample - low) / step, bins - 1)) for sample in ordered)
        scale = 8 * (height - 1) / max(counts.values())
        tops = [math.ceil(counts[x * bins // width] * scale) for x in range(width)]
        rows = [
            "".join(_EIGHTHS[min(max(top - 8 * level, 0), 8)] for top in tops)
            for level in reversed(range(height - 1))
        ]
        right = f"{'≥ ' if high < ordered[-1] else ''}{units.duration(high)}"
        lines = [Content.styled(row, self.colour) for row in rows]
        return [*lines, axis(units.duration(low), right, width)]
