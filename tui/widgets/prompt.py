"""The line in which a filter or a search is typed."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.widgets import Input


class Prompt(Input):
    """Hidden until opened. Enter keeps the text and Escape clears it: both go back to `owner`."""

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
        self.display = True
        self.screen.set_focus(self)

    def on_blur(self) -> None:
        self.display = self.screen.focused is self

    def action_close(self) -> None:
        self.screen.set_focus(self._owner)

    def action_cancel(self) -> None:
        self.value = ""
        self.action_close()
