"""The base class of the plots of a timing's raw samples."""

import math

from textual.content import Content
from textual.widget import Widget

from stridewise.runtime_bench.profiles.results import Timing
from stridewise.tui.themes import COMPUTE, MUTED


class SamplePlot(Widget):
    """A framed plot of a timing's samples. Subclasses implement `plot`."""

    DEFAULT_CLASSES = "panel"

    def __init__(self, timing: Timing | None = None, colour: str = COMPUTE) -> None:
        super().__init__()
        self.show(timing, colour)

    def show(self, timing: Timing | None, colour: str = COMPUTE) -> None:
        """Plot another timing, leaving out samples that are negative or not finite."""
        self.samples = [s for s in timing.samples if 0 <= s < math.inf] if timing else []
        self.colour = colour
        self.refresh()

    def render(self) -> Content:
        """Draw the plot at the widget's size, or say that nothing was measured."""
        if not self.samples:
            return Content.styled("Not measured.", MUTED)
        width, height = max(self.size.width, 12), max(self.size.height, 2)
        return Content("\n").join(self.plot(width, height))

    def plot(self, width: int, height: int) -> list[Content]:
        """Return `height` lines of `width` cells that plot `samples`, which is not empty."""
        raise NotImplementedError


def axis(left: str, right: str, width: int) -> Content:
    """Draw a horizontal axis with a label at each end."""
    return Content.styled(left + right.rjust(width - len(left)), MUTED)
