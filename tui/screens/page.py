"""What the screens about cases share: the keys that act on the selected one."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.screen import Screen

from stridewise.errors import StridewiseError
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult
from stridewise.tui.cells import paragraphs
from stridewise.tui.commands import run_arguments, shell_line
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.screens.rerun import RerunScreen


class Page(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "rerun", "Re-run", tooltip="Run the selected case again, on this machine"),
        Binding("t", "rerun(True)", "Tune", tooltip="Tune the selected case, then run it again"),
        Binding("c", "copy_command", "Copy", tooltip="Copy the command that runs this case"),
    ]

    def __init__(self, profile: OpenProfile, case: CaseResult | None = None) -> None:
        super().__init__()
        self.profile = profile
        self.case = case

    def action_rerun(self, tune: bool = False) -> None:
        if (arguments := self._arguments()) and self.case:
            self.app.push_screen(RerunScreen(arguments, self.case, self.profile.environment, tune))

    def action_copy_command(self) -> None:
        if arguments := self._arguments():
            line = shell_line(arguments)
            self.app.copy_to_clipboard(line)
            # Not every terminal lets a program set the clipboard, so the line is shown as well.
            self.notify(line, title="Copied", markup=False, timeout=10)

    def read_code(self, case: CaseResult) -> CaseCode:
        try:
            return self.profile.reader.code(case.key) or CaseCode()
        except StridewiseError as error:
            self.complain(error)
            return CaseCode()

    def complain(self, error: StridewiseError) -> None:
        self.notify(paragraphs(str(error)), severity="error", markup=False, timeout=10)

    def _arguments(self) -> list[str] | None:
        if self.case is None:
            self.notify("Select a case first.")
            return None
        try:
            return run_arguments(self.case, self.profile.environment)
        except StridewiseError as error:
            self.complain(error)
            return None
