"""Labelled values in a frame. Long ones wrap, and none is cut."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text
from textual.widgets import Static

from stridewise.runtime_bench.profiles import units
from stridewise.text import printable
from stridewise.tui.cells import paragraphs

Fact = tuple[str, str | None]


class Facts(Static):
    """A framed panel with a row for each label and value."""

    DEFAULT_CLASSES = "panel"

    def __init__(self, title: str, facts: Sequence[Fact] = (), id: str | None = None) -> None:
        super().__init__(_grid(facts), id=id)
        self.border_title = title

    def show(self, facts: Sequence[Fact]) -> None:
        """Replace the facts in the panel."""
        self.update(_grid(facts))


def _grid(facts: Sequence[Fact]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True, max_width=24)
    grid.add_column(overflow="fold")
    for label, value in facts:
        grid.add_row(Text(printable(label)), Text(paragraphs(value or units.UNMEASURED)))
    return grid
