"""Highlighted code that draws only the lines in view."""

import re
from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from stridewise.tui.code_lines import CodeLine
from stridewise.tui.highlighting import Language, highlighted
from stridewise.tui.themes import MUTED
from stridewise.tui.widgets.lines import draw_line

_GUTTER = 8
_COMPONENT_OF_CHANGE = {"+": "code--added", "-": "code--removed"}


class CodeView(ScrollView, can_focus=True):
    """A scrolling, searchable view of a listing or a diff."""

    ALLOW_SELECT = False
    COMPONENT_CLASSES: ClassVar[set[str]] = set(_COMPONENT_OF_CHANGE.values())
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
        Binding("left", "pan(-8)", show=False),
        Binding("right", "pan(8)", show=False),
    ]

    def __init__(self, language: Language) -> None:
        super().__init__()
        self.lines: Sequence[CodeLine] = ()
        # The lines that hold what is searched for, and which of them the view is on.
        self.matches: list[int] = []
        self.match = 0
        self._language = language
        self._pattern: re.Pattern[str] | None = None
        self._placeholder = ""

    def show(self, lines: Sequence[CodeLine], placeholder: str) -> None:
        """Replace the lines, and scroll to the top. `placeholder` is shown if there are none."""
        self.lines, self._placeholder = lines, placeholder
        widest = max((len(line.text) for line in lines), default=0)
        self.virtual_size = Size(_GUTTER + widest, len(lines))
        self.scroll_to(0, 0, animate=False, immediate=True)
        self.refresh()

    def search(self, text: str) -> None:
        """Find the lines that hold `text`, in any letter case, and go to the first."""
        pattern = self._pattern = re.compile(re.escape(text), re.IGNORECASE) if text else None
        lines = enumerate(self.lines)
        self.matches = [i for i, line in lines if pattern.search(line.text)] if pattern else []
        self.go_to_match(0)

    def go_to_match(self, number: int) -> None:
        """Scroll a match into view. `number` wraps around at either end."""
        if self.matches and self._pattern:
            self.match = number % len(self.matches)
            index = self.matches[self.match]
            found = self._pattern.search(self.lines[index].text)
            beyond = (found.end() if found else 0) + _GUTTER - self.scrollable_content_region.width
            x = beyond + _GUTTER if beyond > 0 else 0
            self.scroll_to(x, index - self.size.height // 3, animate=False, immediate=True)
        self.refresh()

    def action_pan(self, cells: int) -> None:
        """Scroll sideways by a number of cells."""
        self.scroll_relative(x=cells, animate=False, immediate=True)

    def render_line(self, y: int) -> Strip:
        """Draw one visible line, with its number, its syntax colours and any matches."""
        left, top = self.scroll_offset
        index, width = top + y, self.size.width
        if index >= len(self.lines):
            text = Content.styled(f" {self._placeholder}" if index == 0 else "", MUTED)
            return draw_line(self, text, width)
        line = self.lines[index]
        # Tokens are found a little past the edge, but not along a whole line of constants.
        code = highlighted(line.text[: left + 2 * width], self._language)
        current = bool(self.matches) and self.matches[self.match] == index
        for found in self._pattern.finditer(code.plain) if self._pattern else ():
            style = "bold $background on $warning" if current else "underline on $warning 25%"
            code = code.stylize(style, *found.span())
        gutter = f"{line.number or '':>{_GUTTER - 3}} {line.change} "
        text = Content.assemble((gutter, "bold" if current else MUTED), code[left:])
        return draw_line(self, text, width, _COMPONENT_OF_CHANGE.get(line.change))
