"""The screen on which the user chooses a profile or a baseline."""

from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, Static

from stridewise.errors import StridewiseError
from stridewise.tui.cells import paragraphs
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.tables.files import FILE_TABLE, file_rows
from stridewise.tui.widgets.table_panel import TablePanel
from stridewise.tui.widgets.title_bar import TitleBar


class PickerScreen(Screen[OpenProfile | None]):
    """A list of a folder's profiles and bundles, and the sample. It returns the chosen one."""

    AUTO_FOCUS = "Table"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "app.new_run", "New run", tooltip="Run a workload or a model"),
        Binding("escape", "dismiss", "Back"),
    ]

    def __init__(self, purpose: str, folder: Path) -> None:
        super().__init__()
        self._purpose = purpose
        rows = file_rows(folder)
        self.files = TablePanel("Profiles in this folder", FILE_TABLE, rows, id="files")

    def compose(self) -> ComposeResult:
        """Yield the table of files, and a hint on how to record a profile."""
        yield TitleBar(self._purpose)
        yield self.files
        hint = "To record one, press [b]n[/], or: [b]stridewise run WORKLOAD --output run.swp"
        yield Static(hint, id="hint")
        yield Footer(compact=True)

    def on_table_panel_chosen(self) -> None:
        """Open and return the chosen profile, or say why it cannot be opened."""
        if row := self.files.table.current:
            try:
                self.dismiss(OpenProfile(row.path))
            except StridewiseError as error:
                self.notify(paragraphs(str(error)), severity="error", markup=False)
