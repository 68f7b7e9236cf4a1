"""The screen that compares two runs, to show whether a change helped."""

import asyncio
import threading
from itertools import takewhile
from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Footer, Static

from stridewise.errors import StridewiseError
from stridewise.runtime_bench.profiles.comparison import Comparison, compare
from stridewise.runtime_bench.profiles.comparison_table import summary_sentences
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.tui.cells import plain
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.screens.case import CaseScreen
from stridewise.tui.screens.kernel import KernelScreen
from stridewise.tui.screens.page import Page
from stridewise.tui.tables.changes import CHANGE_TABLE, KERNEL_CHANGE_TABLE, change_rows
from stridewise.tui.tables.kernels import kernel_rows
from stridewise.tui.themes import BAD, DOUBTFUL, MUTED
from stridewise.tui.widgets.table_panel import TablePanel
from stridewise.tui.widgets.title_bar import TitleBar

_NOTHING_IN_COMMON = "The runs have no case in common."


class ComparisonScreen(Page):
    """A table of each case's change in time, above one of the selected case's kernels."""

    AUTO_FOCUS = "#changes Table"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,d", "app.pop_screen", "Back", tooltip="Go back to the new run"),
        Binding("b", "app.choose_baseline", "Baseline", show=False, tooltip="Choose another"),
    ]

    def __init__(self, profile: OpenProfile, baseline: OpenProfile) -> None:
        super().__init__(profile)
        self.baseline = baseline
        self.changes = TablePanel("Cases", CHANGE_TABLE, id="changes")
        self.changes.say_when_empty(plain("Comparing…", MUTED))
        self.kernels = TablePanel("Kernels, drift included", KERNEL_CHANGE_TABLE, id="kernels")
        self._abandoned = threading.Event()

    def compose(self) -> ComposeResult:
        """Yield the summary and the two tables, which stay empty until the comparison is done."""
        yield TitleBar(f"{self.baseline.path.name} → {self.profile.path.name}", "before → after")
        yield Static(id="verdicts")
        yield self.changes
        yield self.kernels
        yield Footer(compact=True)

    def on_mount(self) -> None:
        """Start comparing the runs in the background."""
        self._fill()

    def on_unmount(self) -> None:
        """Tell the background comparison to stop."""
        self._abandoned.set()

    @work(group="compare")
    async def _fill(self) -> None:
        try:
            comparison = await asyncio.to_thread(self._compare)
        except StridewiseError as error:
            self.changes.say_when_empty(plain(str(error), BAD))
            self.changes.table.show(())
            return
        first, *rest = list(summary_sentences(comparison.pairs)) or [_NOTHING_IN_COMMON]
        warnings = [plain(f"Warning: {warning}", DOUBTFUL) for warning in comparison.warnings]
        lines = [plain(first, "bold"), *warnings]
        lines += [plain(" ".join(rest), MUTED)] if rest else []
        self.query_one("#verdicts", Static).update(Content("\n").join(lines))
        self.changes.say_when_empty(plain("Neither run has a case.", MUTED))
        self.changes.table.show(change_rows(comparison))

    def _compare(self) -> Comparison:
        """Read every sample of both runs and compare them, stopping early if the screen is left."""
        before, after = (
            Profile(
                side.environment,
                list(takewhile(lambda _: not self._abandoned.is_set(), side.reader.cases())),
            )
            for side in (self.baseline, self.profile)
        )
        return compare(before, after)

    @on(TablePanel.Moved, "#changes")
    def _show_kernels(self) -> None:
        row = self.changes.table.current
        self.case = row.case if row and row.verdict != "only before" else None
        self.refresh_bindings()
        pair = row.pair if row else None
        timed = pair and pair.change
        why = "Kernels are compared where both runs verified and timed the case."
        self.kernels.say_when_empty(plain(why, MUTED) if row and not timed else Content())
        self.kernels.table.show(pair.kernels if pair and timed else ())

    @on(TablePanel.Chosen, "#changes")
    def _open_case(self) -> None:
        if row := self.changes.table.current:
            self.app.push_screen(CaseScreen(self.profile if self.case else self.baseline, row.case))

    @on(TablePanel.Chosen, "#kernels")
    def _open_kernel(self) -> None:
        row, kernels = self.changes.table.current, self.kernels.table.current
        if not (row and row.pair and kernels):
            return
        profile, case, kernel = (
            (self.profile, row.pair.after, kernels.after)
            if kernels.after
            else (self.baseline, row.pair.before, kernels.before)
        )
        launch = next(index for index, other in enumerate(case.kernels) if other is kernel)
        self.app.push_screen(KernelScreen(profile, case, kernel_rows(case)[launch]))
