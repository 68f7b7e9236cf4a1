"""A table in a frame, with the keys that sort, filter and group it."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.message import Message
from textual.widgets import Input

from stridewise.tui.cells import plain
from stridewise.tui.tables.model import Row, TableSpec
from stridewise.tui.themes import MUTED
from stridewise.tui.widgets.prompt import Prompt
from stridewise.tui.widgets.table import Table


class TablePanel(Vertical, Generic[Row]):
    """A framed `Table` with a filter prompt, and the cursor's position in its border."""

    DEFAULT_CLASSES = "panel"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Open", show=False),
        Binding("slash", "filter", "Filter", tooltip="Keep the rows that hold every word"),
        Binding("s", "sort(1)", "Sort", show=False, tooltip="Sort by the next column"),
        Binding("S", "sort(-1)", "Sort back", show=False, tooltip="Sort by the previous column"),
        Binding("i", "invert", "Invert", show=False, tooltip="Reverse the order"),
        Binding("g", "group", "Group", show=False, tooltip="Group the rows in the next way"),
        Binding("escape", "clear_filter", "Clear filter", show=False, tooltip="Show every row"),
    ]

    class Event(Message):
        """A message from a panel, which handlers can select by the panel's id."""

        def __init__(self, panel: "TablePanel[Any]") -> None:
            super().__init__()
            self._panel = panel

        @property
        def control(self) -> "TablePanel[Any]":
            """The panel that sent the message."""
            return self._panel

    class Moved(Event):
        """The message that the cursor is on another row, or that the rows have changed."""

    class Chosen(Event):
        """The message that the user pressed Enter or double-clicked on a row."""

    def __init__(self, title: str, spec: TableSpec[Row], rows: Sequence[Row] = (), *, id: str):
        super().__init__(id=id)
        self.border_title = title
        self.table = Table(spec, rows)
        self._prompt = Prompt(self.table, "Filter: words that a row must hold")
        self._when_empty = Content()

    def compose(self) -> ComposeResult:
        """Yield the table and its hidden prompt."""
        yield self.table
        yield self._prompt

    def say_when_empty(self, text: Content) -> None:
        """Set the text to show while the table has no rows."""
        self._when_empty = self.table.placeholder = text

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Return whether an action applies: clearing needs a filter, and grouping needs groups."""
        model = self.table.model
        allowed = {"clear_filter": bool(model.filter), "group": bool(model.spec.groupings)}
        return allowed.get(action, True)

    def action_choose(self) -> None:
        """Choose the row under the cursor, or fold or unfold the group there."""
        self.table.action_choose()

    def action_filter(self) -> None:
        """Open the filter prompt."""
        self._prompt.open()

    def action_clear_filter(self) -> None:
        """Clear the filter, so that every row is shown."""
        self._prompt.value = ""

    def action_sort(self, step: int) -> None:
        """Sort by the next column, or by the previous one if `step` is -1."""
        model = self.table.model
        self.table.sort_by(((model.sort or 0) + step) % len(model.spec.columns))

    def action_invert(self) -> None:
        """Reverse the order of the rows."""
        self.table.model.descending = not self.table.model.descending
        self.table.rearrange()

    def action_group(self) -> None:
        """Switch to the next grouping, or to none after the last."""
        model = self.table.model
        ways = [None, *model.spec.groupings]
        model.grouping = ways[(ways.index(model.grouping) + 1) % len(ways)]
        model.folded.clear()
        self.table.rearrange(keep_cursor=True)

    def on_input_changed(self, event: Input.Changed) -> None:
        """Filter the rows as the user types."""
        event.stop()
        if event.value != self.table.model.filter:
            self.table.model.filter = event.value
            self.table.rearrange(keep_cursor=not event.value)

    def on_table_moved(self) -> None:
        """Update the placeholder and the border's subtitle, and pass the message on."""
        model = self.table.model
        unmatched = plain("Nothing matches. Escape clears the filter.", MUTED)
        self.table.placeholder = unmatched if model.rows else self._when_empty
        self.table.refresh()
        facts = [f"by {model.grouping}"] if model.grouping else []
        if model.filter:
            facts.append(f"/{model.filter}: {model.matches:,} of {len(model.rows):,}")
        elif model.lines and not model.grouping:
            facts.append(f"{self.table.cursor + 1:,} of {len(model.rows):,}")
        self.border_subtitle = plain(" · ".join(facts)) if facts else None
        self.post_message(self.Moved(self))

    def on_table_chosen(self) -> None:
        """Pass the table's message on as the panel's own."""
        self.post_message(self.Chosen(self))
