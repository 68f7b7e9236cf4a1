"""A row of large facts, each under its label."""

from collections.abc import Sequence

from textual.content import Content
from textual.widget import Widget

from stridewise.tui.themes import COMPUTE, MUTED

Headline = tuple[str, Content]


class Headlines(Widget):
    """A strip of figures in bold under their labels, spaced across the screen."""

    def __init__(self, headlines: Sequence[Headline] = ()) -> None:
        super().__init__()
        self._headlines = headlines

    def show(self, headlines: Sequence[Headline]) -> None:
        """Replace the figures in the strip."""
        self._headlines = headlines
        self.refresh()

    def render(self) -> Content:
        """Draw the line of labels and the line of values."""
        widths = [max(len(label), value.cell_length) + 2 for label, value in self._headlines]
        spare = max(self.size.width - sum(widths), 0) // max(len(widths), 1)
        edge = Content.styled("▎", f"{COMPUTE} 60%")
        labels, values = Content(), Content()
        for (label, value), width in zip(self._headlines, widths):
            labels += (edge + Content.styled(label, MUTED)).truncate(width + spare, pad=True)
            values += (edge + value.stylize("bold")).truncate(width + spare, pad=True)
        return Content("\n").join([labels, values])
