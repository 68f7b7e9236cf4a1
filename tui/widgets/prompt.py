"""The line in which a filter or a search is typed."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.widgets import Input


class Prompt(Input):
    """An input line that is hidden until it is opened.

    Enter keeps the text and Escape clears it. Both give the focus back to `owner`.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "close", "Keep"),
        Binding("escape", "cancel", "Clear"),
        Binding("down,up", "close", show=False),
    ]

    def __init__(self, owner: Widget, placeholder: str) -> None:
        super().__init__(placeholder=placeholder, compact=True)
        self.cursor_blink = False
        self.display = False
        self._owner = owner

    def open(self) -> None:
        """Show the prompt, and give it the focus."""
        self.display = True
        self.screen.set_focus(self)

    def on_blur(self) -> None:
        """Hide the prompt, unless only the terminal's window lost the focus."""
        self.display = self.screen.focused is self

    def action_close(self) -> None:
        """Give the focus back to the owner, and keep the text."""
        self.screen.set_focus(self._owner)

    def action_cancel(self) -> None:
        """Clear the text, and give the focus back to the owner."""
        self.value = ""
        self.action_close()
