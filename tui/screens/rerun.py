"""Runs a case again, perhaps after tuning it, and sets the result against the recorded one."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from stridewise.errors import StridewiseError
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.comparison import compare_case, differences
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseResult, Environment
from stridewise.tui import cells
from stridewise.tui.cells import ESTIMATE, plain
from stridewise.tui.child import run_stridewise
from stridewise.tui.commands import shell_line
from stridewise.tui.tables.changes import STYLE_OF_VERDICT
from stridewise.tui.themes import BAD, COMPUTE, DOUBTFUL, MUTED

# The dialog's frame, padding and scroll bar.
_FRAME_WIDTH = 8
_TUNING = "Searching schedules, for about 30 s…"
_SIMULATING = "Compiling, simulating and verifying…"
_RUNNING = "Compiling, verifying and timing…"


class RerunScreen(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "Close")]

    def __init__(
        self, arguments: Sequence[str], case: CaseResult, environment: Environment, tune: bool
    ) -> None:
        super().__init__()
        self._arguments = arguments
        self._tuning = ["tune", *arguments[1:]] if tune else None
        self._case = case
        self._environment = environment

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as dialog:
            dialog.border_title = "Tune" if self._tuning else "Re-run"
            dialog.border_subtitle = "esc stops it"
            yield Static(plain(f"$ {shell_line(self._tuning or self._arguments)}", COMPUTE))
            # No spinner: drawing one would take time from the kernels that are being timed.
            running = _SIMULATING if self._case.simulated else _RUNNING
            yield Static(plain(_TUNING if self._tuning else running, MUTED), id="outcome")
            yield Static(id="output")

    def on_mount(self) -> None:
        self._run_again()

    @work(group="rerun")
    async def _run_again(self) -> None:
        columns, output = min(self.app.size.width, 110) - _FRAME_WIDTH, ""
        try:
            if self._tuning:
                status, output = await run_stridewise(self._tuning, columns)
                if status:
                    raise StridewiseError(f"Tuning ended with status {status}.")
                self.query_one("#outcome", Static).update(plain(_RUNNING, MUTED))
            with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
                path = Path(folder, "again.swp")
                arguments = [*self._arguments, "--output", str(path)]
                status, table = await run_stridewise(arguments, columns)
                output = "\n".join(filter(None, (output, table)))
                again = Profile.load(path, code=False) if path.exists() else None
            failure = plain(f"The run ended with status {status} and no result.", BAD)
            outcome = list(self._outcome(again)) if again and again.cases else [failure]
        except (StridewiseError, OSError) as error:
            outcome = [plain(str(error), BAD)]
        self.query_one("#outcome", Static).update(Content("\n").join(outcome))
        self.query_one("#output", Static).update(Content(cells.paragraphs(output)))
        self.query_one(".dialog").border_subtitle = "esc closes"

    def _outcome(self, again: Profile) -> Iterator[Content]:
        pair = compare_case(self._case, again.cases[0], self._environment, again.environment)
        old, new = (
            units.duration(case.median_us) if case.median_us else case.status
            for case in (pair.before, pair.after)
        )
        verdict = plain(pair.verdict, STYLE_OF_VERDICT.get(pair.verdict, ""))
        yield Content.assemble(f"Recorded {old}, now {new}: ", verdict).stylize("bold")
        if change := pair.change:
            margin = units.percent(change.margin)
            yield plain(f"Change {ESTIMATE}{units.change(change.ratio)}, margin {margin}.")
            if change.caveat:
                yield plain(f"Drift cannot be told from a real change: {change.caveat}.", DOUBTFUL)
        for difference in differences(self._environment, again.environment):
            yield plain(f"Warning: {difference}", DOUBTFUL)
