"""What the screens about cases share: the keys that act on the selected one, or on a part of it."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, cast

from textual.binding import Binding, BindingType
from textual.screen import Screen

from stridewise.errors import InvalidValueError, StridewiseError
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult
from stridewise.tui.cells import paragraphs
from stridewise.tui.commands import Command, Request, can_be_run, shell_line
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.tables.kernels import KernelRow
from stridewise.tui.widgets.table import Table

# Seconds of tuning for a case or a part of one, and for a whole model.
BUDGET, MODEL_BUDGET = 30, 120


class PagePart(NamedTuple):
    module: str | None
    # Where the part is one launch.
    kernel: KernelRow | None = None


def part_of(kernel: KernelRow | None) -> PagePart | None:
    return PagePart(kernel.dispatch.module, kernel) if kernel and kernel.kind != "host" else None


def part_at(table: Table[KernelRow]) -> PagePart | None:
    """The launch under the cursor, or the module."""
    if not (group := table.current_group):
        return part_of(table.current)
    module = table.model.grouping == "module" and group.rows[0].dispatch.module
    return PagePart(".".join(module.split(".")[: len(group.path)])) if module else None


class Page(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "rerun", "Re-run", tooltip="Run the selected case again, on this machine"),
        Binding("t", "tune", "Tune", tooltip="Tune what is selected, then run it again"),
        Binding("e", "extract", "Extract", tooltip="Take the layer out as a case of its own"),
        Binding("v", "vary", "Vary", tooltip="Try the case in another layout or type"),
        Binding("c", "copy_command", "Copy", show=False, tooltip="Copy the case's command"),
    ]

    def __init__(self, profile: OpenProfile, case: CaseResult | None = None) -> None:
        super().__init__()
        self.profile = profile
        self.case = case

    def part(self, focused: bool = False) -> PagePart | None:
        """What is selected within the case. With `focused`, only if the keys go to it."""
        return None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        case, ran = self.case, self.profile.environment.ran
        if action == "extract":
            return bool(ran and case and case.is_whole_model and self.part())
        if action in ("rerun", "tune", "vary", "copy_command"):
            return bool(
                ran and case and can_be_run(case) and not (action == "tune" and case.simulated)
            )
        return True

    def action_rerun(self) -> None:
        self._with_command(lambda command: self._start(Request("Re-run", command, self.case)))

    def action_tune(self) -> None:
        assert self.case
        is_model = self.case.is_whole_model
        part = self.part(focused=True) if is_model else None
        options = ["--budget", str(MODEL_BUDGET if is_model and not part else BUDGET)]
        if part and part.module:
            options += ["--filter", rf"^{re.escape(part.module)}(\.|$)"]
        elif part and part.kernel:
            options += ["--filter", f"^{re.escape(part.kernel.dispatch.name.rpartition('_')[0])}"]
        self._with_command(
            lambda command: self._start(Request("Tune", command, self.case, options))
        )

    def action_extract(self) -> None:
        part = self.part()
        assert self.case and part
        if layer := part.kernel and part.kernel.dispatch.layer:
            request = partial(Request, "Extract", label=part.module)
            self._with_command(lambda command: self._start(request(command)), layer)
        elif (module := part.module) and self.case.command:
            self._with_command(lambda c: self._start(Request("Extract", c.of_module(module))))
        else:
            self.notify(
                "A convolution or a matrix product can be taken out. So can any module, if the "
                "profile says which file its model came from."
            )

    def action_vary(self) -> None:
        from stridewise.tui.screens.questions import VariantScreen

        case = self.case
        assert case

        def run_as(change: tuple[str, str] | None) -> None:
            if change:
                self._with_command(lambda c: self._start(Request("Vary", c.changed(*change), case)))

        self.app.push_screen(VariantScreen(case), run_as)

    def action_copy_command(self) -> None:
        def copy(command: Command) -> None:
            self.app.copy_to_clipboard(line := shell_line(command.words()))
            # Not every terminal lets a program set the clipboard, so the line is shown as well.
            self.notify(paragraphs(line), title="Copied", markup=False, timeout=10)

        self._with_command(copy)

    def read_code(self, case: CaseResult) -> CaseCode:
        try:
            return self.profile.reader.code(case.key) or CaseCode()
        except StridewiseError as error:
            self.complain(error)
            return CaseCode()

    def complain(self, error: StridewiseError) -> None:
        self.notify(paragraphs(str(error)), severity="error", markup=False, timeout=10)

    def _with_command(self, use: Callable[[Command], None], layer: str | None = None) -> None:
        assert self.case
        try:
            use(Command.of(self.case, self.profile.environment, layer))
        except StridewiseError as error:
            self.complain(error)

    def _start(self, request: Request) -> None:
        # Dialogs stay out of the first paint.
        from stridewise.tui.screens.questions import ConsentScreen
        from stridewise.tui.screens.work import RerunScreen

        bench = cast(Bench, self.app)
        name = request.command.model_file
        if name and not os.path.isfile(bench.folder / name):
            raise InvalidValueError(f"There is no {name} here: open the profile where it was run.")

        def start() -> None:
            self.app.push_screen(RerunScreen(request, self.profile, bench.folder), bench.show_case)

        if not name or name in bench.trusted:
            start()
            return

        def start_if(agreed: bool | None) -> None:
            if agreed:
                bench.trusted.add(name)
                start()

        self.app.push_screen(ConsentScreen(str((bench.folder / name).resolve())), start_if)


class Bench(Protocol):
    """What a page needs of the dashboard."""

    folder: Path
    # The files that the user has agreed to run.
    trusted: set[str]

    async def show_case(self, key: str | None) -> None: ...
