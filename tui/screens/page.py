"""The base class of the screens about cases, with the keys that act on the selection."""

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
    """The part of a model that is selected: a module, or one launch in it."""

    module: str | None
    # This is set if the part is a single launch.
    kernel: KernelRow | None = None


def part_of(kernel: KernelRow | None) -> PagePart | None:
    """Return the part for a launch, or None if there is no row or it is time on the host."""
    return PagePart(kernel.dispatch.module, kernel) if kernel and kernel.kind != "host" else None


def part_at(table: Table[KernelRow]) -> PagePart | None:
    """Return the launch or the module under a table's cursor."""
    if not (group := table.current_group):
        return part_of(table.current)
    module = table.model.grouping == "module" and group.rows[0].dispatch.module
    return PagePart(".".join(module.split(".")[: len(group.path)])) if module else None


class Page(Screen[None]):
    """A screen with a selected case, which the user can re-run, tune, vary or take apart."""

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
        """Return what is selected within the case.

        With `focused`, a selection counts only if its table has the keyboard focus.
        """
        return None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Return whether an action applies to the selection, so that Textual offers its key."""
        case, ran = self.case, self.profile.environment.ran
        if action == "extract":
            return bool(ran and case and case.is_whole_model and self.part())
        if action in ("rerun", "tune", "vary", "copy_command"):
            return bool(
                ran and case and can_be_run(case) and not (action == "tune" and case.simulated)
            )
        return True

    def action_rerun(self) -> None:
        """Run the selected case again, and compare the result with the recorded one."""
        self._with_command(lambda command: self._start(Request("Re-run", command, self.case)))

    def action_tune(self) -> None:
        """Tune the selected case, or the selected part of a model, and then run the case again."""
        assert self.case
        is_model = self.case.is_whole_model
        part = self.part(focused=True) if is_model else None
        options = ["--budget", str(MODEL_BUDGET if is_model and not part else BUDGET)]
        if part and part.module:
            options += ["--filter", rf"^{re.escape(part.module)}(\.|$)"]
        elif part and part.kernel:
            options += ["--filter", f"^{re.escape(part.kernel.dispatch.name.rpartition('_')[0])}"]
        self._with_command(lambda c: self._start(Request("Tune", c, self.case, options)))

    def action_extract(self) -> None:
        """Run the selected layer or module of a model as a case of its own."""
        part = self.part()
        assert self.case and part
        if layer := part.kernel and part.kernel.dispatch.layer:
            request = partial(Request, "Extract", label=part.module)
            self._with_command(lambda command: self._start(request(command)), layer)
        elif (module := part.module) and self.case.command:
            self._with_command(lambda c: self._start(Request("Extract", c.of_module(module))))
        else:
            self.notify(
                "A convolution or a matmul can be taken out. So can any module, if the "
                "profile says which file its model came from."
            )

    def action_vary(self) -> None:
        """Ask for another layout or dtype, and run the selected case in it."""
        from stridewise.tui.screens.questions import VariantScreen

        case = self.case
        assert case

        def run_as(change: tuple[str, str] | None) -> None:
            if change:
                self._with_command(lambda c: self._start(Request("Vary", c.changed(*change), case)))

        self.app.push_screen(VariantScreen(case), run_as)

    def action_copy_command(self) -> None:
        """Copy the command that runs the selected case to the clipboard."""

        def copy(command: Command) -> None:
            self.app.copy_to_clipboard(line := shell_line(command.words()))
            # Not every terminal lets a program set the clipboard, so the line is shown as well.
            self.notify(paragraphs(line), title="Copied", markup=False, timeout=10)

        self._with_command(copy)

    def read_code(self, case: CaseResult) -> CaseCode:
        """Return a case's IR and assembly. If they cannot be read, say so and return no code."""
        try:
            return self.profile.reader.code(case.key) or CaseCode()
        except StridewiseError as error:
            self.complain(error)
            return CaseCode()

    def complain(self, error: StridewiseError) -> None:
        """Show an error as a notification."""
        self.notify(paragraphs(str(error)), severity="error", markup=False, timeout=10)

    def _with_command(self, use: Callable[[Command], None], layer: str | None = None) -> None:
        assert self.case
        try:
            use(Command.of(self.case, self.profile.environment, layer))
        except StridewiseError as error:
            self.complain(error)

    def _start(self, request: Request) -> None:
        """Run a request, after asking for consent if it would load a model file not yet trusted."""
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
    """The part of `Dashboard` that a page uses, which it cannot import without a cycle."""

    folder: Path
    # The files that the user has agreed to run.
    trusted: set[str]

    async def show_case(self, key: str | None) -> None:
        """Go back to the overview, and select the case that was just run."""
