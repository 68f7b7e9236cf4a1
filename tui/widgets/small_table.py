"""A framed table of a few rows, as tall as they are."""

from collections.abc import Sequence

from stridewise.tui.cells import plain
from stridewise.tui.tables.model import Row, TableSpec
from stridewise.tui.themes import MUTED
from stridewise.tui.widgets.table import Table


class SmallTable(Table[Row]):
    """A table with a title and no visible cursor, which shows all its rows at once."""

    DEFAULT_CLASSES = "panel -passive"

    def __init__(self, title: str, spec: TableSpec[Row], rows: Sequence[Row]) -> None:
        super().__init__(spec, rows)
        self.border_title = title
        self.placeholder = plain("Not recorded.", MUTED)
        # The header, and the two lines of the frame.
        self.styles.height = max(len(rows), 1) + 3
