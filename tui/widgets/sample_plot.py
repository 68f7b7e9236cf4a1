"""What the plots of raw samples share."""

import math

from textual.content import Content
from textual.widget import Widget

from stridewise.runtime_bench.profiles.results import Timing
from stridewise.tui.themes import COMPUTE, MUTED


class SamplePlot(Widget):
    DEFAULT_CLASSES = "panel"

    def __init__(self, timing: Timing | None = None, colour: str = COMPUTE) -> None:
        super().__init__()
        self.show(timing, colour)

    def show(self, timing: Timing | None, colour: str = COMPUTE) -> None:
        self.samples = [s for s in timing.samples if 0 <= s < math.inf] if timing else []
        self.colour = colour
        self.refresh()

    def render(self) -> Content:
        if not self.samples:
            return Content.styled("Not measured.", MUTED)
        width, height = max(self.size.width, 12), max(self.size.height, 2)
        return Content("\n").join(self.plot(width, height))

    def plot(self, width: int, height: int) -> list[Content]:
        raise NotImplementedError


def axis(left: str, right: str, width: int) -> Content:
    return Content.styled(left + right.rjust(width - len(left)), MUTED)
