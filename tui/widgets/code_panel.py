"""Code in a frame, with the keys that search it."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input

from stridewise.runtime_bench.profiles import units
from stridewise.tui.cells import plain
from stridewise.tui.code_lines import CodeLine
from stridewise.tui.highlighting import Language
from stridewise.tui.widgets.code_view import CodeView
from stridewise.tui.widgets.prompt import Prompt


class CodePanel(Vertical):
    """A framed `CodeView` with a search prompt."""

    DEFAULT_CLASSES = "panel"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Search", tooltip="Find text in the code"),
        Binding("n", "step(1)", "Next", tooltip="Go to the next match"),
        Binding("N", "step(-1)", "Previous", show=False, tooltip="Go to the previous match"),
    ]

    def __init__(self, language: Language, id: str) -> None:
        super().__init__(id=id)
        self.view = CodeView(language)
        self._prompt = Prompt(self.view, "Search")

    def compose(self) -> ComposeResult:
        """Yield the code view and its hidden prompt."""
        yield self.view
        yield self._prompt

    def show(self, title: str, lines: Sequence[CodeLine], placeholder: str) -> None:
        """Show other code, or `placeholder` if there are no lines, and repeat the search in it."""
        self.border_title = plain(title)
        self.view.show(lines, placeholder)
        self._search()

    def action_search(self) -> None:
        """Open the search prompt."""
        self._prompt.open()

    def action_step(self, step: int) -> None:
        """Go forward or back by `step` matches."""
        self.view.go_to_match(self.view.match + step)
        self._describe()

    def on_input_changed(self, event: Input.Changed) -> None:
        """Search again as the user types."""
        event.stop()
        self._search()

    def _search(self) -> None:
        self.view.search(self._prompt.value)
        self._describe()

    def _describe(self) -> None:
        view, wanted = self.view, self._prompt.value
        found = f"{view.match + 1:,} of {len(view.matches):,}" if view.matches else "no match"
        length = units.counted(len(view.lines), "line")
        self.border_subtitle = plain(f"/{wanted}: {found}" if wanted else length)
