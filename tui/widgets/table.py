"""A table that draws only the lines in view, so that its length costs nothing."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from stridewise.tui.cells import plain
from stridewise.tui.tables.model import INDENT, Column, Group, Row, TableModel, TableSpec
from stridewise.tui.themes import COMPUTE, MUTED
from stridewise.tui.widgets.lines import draw_line

_GAP = 2
# The cursor's mark on the left, and the sign of more columns on the right.
_MARGINS = 2
_ROWS_MEASURED = 100
_WIDEST_TEXT = 60


class Table(ScrollView, Generic[Row], can_focus=True):
    """A scrolling table with a cursor, which displays a `TableModel`.

    The left and right keys reach the columns that do not fit. The first column stays in view.
    """

    ALLOW_SELECT = False
    COMPONENT_CLASSES: ClassVar[set[str]] = {"table--header", "table--cursor", "table--group"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "jump(0)", show=False),
        Binding("end", "jump(-1)", show=False),
        Binding("left", "shift(-1)", show=False),
        Binding("right", "shift(1)", show=False),
    ]

    class Moved(Message):
        """The message that the cursor is on another row, or that the rows have changed."""

    class Chosen(Message):
        """The message that the user pressed Enter or double-clicked on a row."""

    def __init__(self, spec: TableSpec[Row], rows: Sequence[Row] = (), id: str | None = None):
        super().__init__(id=id)
        self.model = TableModel(spec)
        self.cursor = 0
        self.placeholder = Content()
        self._first_column = 1
        self._widths = [0] * len(spec.columns)
        self._take(rows)
        self.model.arrange()

    def on_mount(self) -> None:
        """Put the cursor on the first line."""
        self._place_cursor(0)

    @property
    def current(self) -> Row | None:
        """The row under the cursor, or None if the table is empty or the cursor is on a group."""
        line = self._line(self.cursor)
        return None if isinstance(line, Group) else line

    @property
    def current_group(self) -> Group | None:
        """The group whose heading is under the cursor, if any."""
        line = self._line(self.cursor)
        return line if isinstance(line, Group) else None

    def show(self, rows: Sequence[Row], *, keep_cursor: bool = False) -> None:
        """Replace the rows, and then rearrange them."""
        self._take(rows)
        self.rearrange(keep_cursor=keep_cursor)

    def rearrange(self, *, keep_cursor: bool = False) -> None:
        """Apply the model's settings. The cursor goes to the top, unless it can keep its row."""
        line = self._line(self.cursor) if keep_cursor else None
        self.model.arrange()
        found = None if line is None else self.model.find(self.model.identity(line))
        if found is not None and self.scroll_offset.y:
            # Away from the top, the row keeps its place on the screen as others arrive above it.
            self.virtual_size = Size(0, len(self.model.lines) + 1)
            self._scroll_to_line(self.scroll_offset.y + found - self.cursor)
        self._place_cursor(found or 0)

    def sort_by(self, index: int) -> None:
        """Sort by a column and bring it into view, or reverse the order if already sorted by it."""
        model = self.model
        numeric = model.spec.columns[index].numeric
        model.descending = not model.descending if index == model.sort else numeric
        model.sort = index
        self._first_column = min(self._first_column, max(index, 1))
        while index not in self._columns_in_view():
            self._first_column += 1
        self.rearrange()

    def seek(self, wanted: Callable[[Row], bool]) -> bool:
        """Move to the next wanted row, wrapping around, and return whether there is one."""
        lines = self.model.lines
        for index in (*range(self.cursor + 1, len(lines)), *range(len(lines))):
            line = lines[index]
            if not isinstance(line, Group) and wanted(line):
                self._place_cursor(index)
                return True
        return False

    def action_move(self, step: int) -> None:
        """Move the cursor by `step` lines."""
        self._place_cursor(self.cursor + step)

    def action_page(self, direction: int) -> None:
        """Move the cursor a page down, or up if `direction` is -1."""
        self.action_move(direction * self._page)

    def action_jump(self, index: int) -> None:
        """Move the cursor to a line, where -1 is the last."""
        self._place_cursor(index % max(len(self.model.lines), 1))

    def action_shift(self, step: int) -> None:
        """Scroll sideways by `step` columns."""
        if step < 0 or len(self._widths) - 1 not in self._columns_in_view():
            self._first_column = max(self._first_column + step, 1)
            self.refresh()

    def action_choose(self) -> None:
        """Fold or unfold the group under the cursor, or post `Chosen` for a row."""
        line = self._line(self.cursor)
        if isinstance(line, Group):
            self.model.folded ^= {line.path}
            self.rearrange(keep_cursor=True)
        elif line is not None:
            self.post_message(self.Chosen())

    def on_click(self, event: events.Click) -> None:
        """Sort by a clicked title, or select a clicked line and choose it on a double click."""
        if (offset := event.get_content_offset(self)) is None:
            return
        index = self.scroll_offset.y + offset.y - 1
        if offset.y == 0:
            self._click_header(offset.x)
        elif index < len(self.model.lines):
            self._place_cursor(index)
            if event.chain == 2:
                self.action_choose()

    def on_resize(self) -> None:
        """Keep the cursor in view."""
        self._reveal_cursor()

    def render_line(self, y: int) -> Strip:
        """Draw one visible line: the header, a row, a group's heading or the placeholder."""
        index = self.scroll_offset.y + y - 1
        line = self._line(index)
        component = None
        if y == 0:
            text, component = self._header(), "table--header"
        elif line is None:
            text = self.placeholder.pad_left(1) if index == 0 else Content()
        else:
            marked = index == self.cursor and not self.has_class("-passive")
            mark = Content.styled("▌", COMPUTE if self.has_focus else MUTED) if marked else " "
            depth = self.model.depths[index] if self.model.depths else 0
            text = Content.assemble(mark, self._cells(line, depth))
            grouped = "table--group" if isinstance(line, Group) else None
            component = "table--cursor" if marked else grouped
        return draw_line(self, text, self.size.width, component)

    @property
    def _page(self) -> int:
        return max(self.size.height - 1, 1)

    def _line(self, index: int) -> Row | Group | None:
        return self.model.lines[index] if 0 <= index < len(self.model.lines) else None

    def _take(self, rows: Sequence[Row]) -> None:
        self.model.set_rows(rows)
        sample = rows[:: len(rows) // _ROWS_MEASURED + 1]
        for index, column in enumerate(self.model.spec.columns):
            lengths = (column.cell(row).cell_length for row in sample)
            width = column.width or min(max(lengths, default=0), _WIDEST_TEXT)
            self._widths[index] = max(width, len(column.title))

    def _place_cursor(self, index: int) -> None:
        self.cursor = max(min(index, len(self.model.lines) - 1), 0)
        self.virtual_size = Size(0, len(self.model.lines) + 1)
        self._reveal_cursor()
        self.refresh()
        self.post_message(self.Moved())

    def _reveal_cursor(self) -> None:
        top = self.scroll_offset.y
        self._scroll_to_line(min(max(top, self.cursor - self._page + 1), self.cursor))

    def _scroll_to_line(self, top: int) -> None:
        self.scroll_to(y=top, animate=False, immediate=True, force=True)

    def _columns_in_view(self) -> dict[int, int]:
        """Return the width of each visible column, by its index.

        Only whole columns are shown, and the first takes the room that is left.
        """
        room = self.scrollable_content_region.width - _MARGINS
        names = max(self._widths[0] + INDENT * self.model.deepest, self.model.widest_heading)
        shown = {0: min(names, max(room // 2, 12))}
        room -= shown[0]
        for index in range(self._first_column, len(self._widths)):
            if self._widths[index] + _GAP > room and len(shown) > 1:
                break
            shown[index] = max(min(self._widths[index], room - _GAP), 1)
            room -= shown[index] + _GAP
        shown[0] = max(shown[0], min(shown[0] + room, names + 2 * _GAP))
        return shown

    def _header(self) -> Content:
        model, shown = self.model, self._columns_in_view()
        parts = [Content("◂" if self._first_column > 1 else " ")]
        for index, width in shown.items():
            column = model.spec.columns[index]
            title = Content.styled(column.title, COMPUTE if index == model.sort else MUTED)
            if index == model.sort:
                title += Content.styled("↓" if model.descending else "↑", COMPUTE)
            indent = width - len(column.title) if column.numeric else 0
            parts.append(title.pad_left(max(indent, 0)).truncate(width + _GAP, pad=True))
        room = self.scrollable_content_region.width - 1
        more = "" if len(self._widths) - 1 in shown else "▸"
        return Content.assemble(*parts).truncate(room - len(more) + 1, pad=True) + more

    def _cells(self, line: Row | Group, depth: int) -> Content:
        spec, shown = self.model.spec, self._columns_in_view()
        note: Content | None
        if isinstance(line, Group):
            name, note = plain(line.heading), line.subtotal
        else:
            name, note = spec.columns[0].cell(line), spec.note(line)
        indent = min(INDENT * depth, shown[0] // 2)
        parts = [_shortened(name, shown.pop(0) - indent).pad_left(indent)]
        if note is not None:
            room = self.scrollable_content_region.width - _MARGINS - parts[0].cell_length - _GAP
            parts.append(note.truncate(max(room, 1), ellipsis=True))
            if isinstance(line, Group) and note.cell_length + line.detail.cell_length <= room:
                parts[-1] += line.detail
        else:
            parts += [_cell(spec.columns[index], line, width) for index, width in shown.items()]
        return Content(" " * _GAP).join(parts)

    def _click_header(self, x: int) -> None:
        edge = 1
        for index, width in self._columns_in_view().items():
            edge += width + _GAP
            if 0 < x < edge - 1:
                self.sort_by(index)
                return
        self.action_shift(1 if x else -1)


def _cell(column: Column[Any], row: object, width: int) -> Content:
    cell = column.cell(row)
    if column.numeric:
        cell = cell.pad_left(max(width - cell.cell_length, 0))
    return cell.truncate(width, ellipsis=True, pad=True)


def _shortened(name: Content, width: int) -> Content:
    """Fit a name to `width` by cutting its middle, as similar names differ at their ends."""
    if len(name) > width:
        tail = width // 3
        name = Content.assemble(name[: width - tail - 1], "…", name[len(name) - tail :])
    return name.truncate(width, ellipsis=True, pad=True)
