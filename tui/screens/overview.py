"""The first screen, which shows where a run's time goes."""

import asyncio
from dataclasses import replace
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Footer

from stridewise.errors import StridewiseError
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.advice import TUNE, Advice, advice_for
from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.runtime_bench.profiles.summary import CaseSummary
from stridewise.tui import cells, descriptions
from stridewise.tui.cells import plain
from stridewise.tui.commands import Command, Request
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.screens.page import MODEL_BUDGET, Page, PagePart, part_at
from stridewise.tui.tables.cases import is_faulty
from stridewise.tui.tables.kernels import kernel_rows
from stridewise.tui.tables.untimed import cases_table_for, kernels_table_for
from stridewise.tui.themes import BAD, COMPUTE, COPY, DOUBTFUL, MUTED
from stridewise.tui.widgets.facts import Facts
from stridewise.tui.widgets.headlines import Headline, Headlines
from stridewise.tui.widgets.histogram import Histogram
from stridewise.tui.widgets.sample_plot import SamplePlot
from stridewise.tui.widgets.sample_sequence import SampleSequence
from stridewise.tui.widgets.table_panel import TablePanel
from stridewise.tui.widgets.title_bar import TitleBar

POLL_SECONDS = 1.0
# A table's lines that are not rows: two borders, the header and the filter.
_FRAME_LINES = 4


class OverviewScreen(Page):
    """A table of a run's cases, above the selected case's kernels and a preview of one."""

    AUTO_FOCUS = "#cases Table"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("m", "open_model", "Modules", tooltip="Show the model's tree and its timeline"),
        Binding("a", "try_advice", "Try", tooltip="Try the advice, and see what it saves"),
        Binding("n", "app.new_run", "New run", show=False, tooltip="Run a workload or a model"),
        Binding("d", "app.compare", "Diff", tooltip="Compare this run with a baseline"),
        Binding("x", "next_fault", "Next fault", show=False, tooltip="Find a wrong or failed case"),
        Binding(
            "o", "app.choose_profile", "Open a profile", show=False, tooltip="Open another profile"
        ),
    ]

    def __init__(self, profile: OpenProfile) -> None:
        super().__init__(profile)
        self._simulated = profile.environment.simulated
        cases, kernels = cases_table_for(profile), kernels_table_for(profile.environment)
        self.cases = TablePanel("Cases", cases, profile.cases, id="cases")
        self.cases.say_when_empty(plain("No cases yet. They appear as a run adds them.", MUTED))
        self.kernels = TablePanel("Kernels", kernels, id="kernels")
        self._shown: CaseSummary | None = None
        self._advice = list[Advice]()
        self._following = asyncio.Lock()
        self._lost, self._offered = False, list[str]()

    def compose(self) -> ComposeResult:
        """Yield the headlines, the two tables and the preview."""
        yield TitleBar(*self._title())
        yield Headlines(self._headlines())
        yield self.cases
        yield Facts("What to try", id="advice")
        yield self.kernels
        with Horizontal(id="preview"):
            yield Facts("Selected kernel")
            if self._simulated:
                yield Facts(descriptions.COUNTERS, id="counters")
            elif self.profile.environment.ran:
                yield Histogram()
                yield SampleSequence()
        yield Footer(compact=True)

    def on_mount(self) -> None:
        """Start polling the file for new cases."""
        self.run_worker(self._keep_following(), group="follow")

    async def follow(self) -> None:
        """Show the cases that were written since the last look."""
        async with self._following:
            try:
                news = await asyncio.to_thread(self.profile.read_news)
            except StridewiseError as error:
                if not self._lost:
                    self.complain(error)
                self._lost = True
                return
            self._lost = False
            if news:
                self.profile.take(news)
                self.query_one(TitleBar).show(*self._title())
                self.query_one(Headlines).show(self._headlines())
                self.cases.table.show(self.profile.cases, keep_cursor=True)

    def part(self, focused: bool = False) -> PagePart | None:
        return (
            None if focused and not self.kernels.has_focus_within else part_at(self.kernels.table)
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "try_advice":
            return super().check_action("rerun", ()) and any(a.change for a in self._advice)
        if action == "open_model":
            return bool(self.case and self.case.is_whole_model and self.case.kernels)
        return super().check_action(action, parameters)

    def action_open_model(self) -> None:
        """Open the module tree of the selected model."""
        from stridewise.tui.screens.model import ModelScreen

        if self.case:
            self.app.push_screen(ModelScreen(self.profile, self.case))

    def action_try_advice(self) -> None:
        """Try the first piece of advice that needs no edit to the model."""
        advice, case = next(each for each in self._advice if each.change), self.case

        def start(command: Command) -> None:
            request = Request("Try the advice", command, case, promised_us=advice.saves_us)
            if advice.change == TUNE:
                self._start(replace(request, tuning=["--budget", str(MODEL_BUDGET)]))
            else:
                self._start(replace(request, command=command.changed(*advice.change)))

        self._with_command(start)

    def action_next_fault(self) -> None:
        """Move the cursor to the next wrong or failed case."""
        if not self.cases.table.seek(is_faulty):
            self.notify("No case in the table is wrong or failed.")

    @on(TablePanel.Moved, "#cases")
    def _show_kernels(self) -> None:
        # A whole model is one case with many kernels, which then get the room.
        model = self.cases.table.model
        self.cases.styles.max_height = max(len(model.rows), len(model.lines)) + _FRAME_LINES
        summary = self.cases.table.current
        if summary == self._shown:
            return
        self._shown, self.case, remark = summary, None, Content()
        if summary:
            try:
                self.case = self.profile.reader.case(summary.key)
                remark = _why_no_kernels(self.case)
            except StridewiseError as error:
                remark = plain(str(error), BAD)
        self._advice, panel = (
            advice_for(self.case) if self.case else [],
            self.query_one("#advice", Facts),
        )
        panel.display = bool(self._advice)
        panel.show(
            [(f"saves {cells.ESTIMATE}{units.duration(a.saves_us)}", a.text) for a in self._advice]
        )
        self.kernels.border_title = _kernels_title(self.case)
        self.kernels.say_when_empty(remark)
        self.kernels.table.show(kernel_rows(self.case) if self.case else ())

    @on(TablePanel.Moved, "#kernels")
    def _preview_kernel(self) -> None:
        kernel, offered = self.kernels.table.current, list(self.active_bindings)
        # Redrawing the footer takes longer than the rest of a step of the cursor.
        if offered != self._offered:
            self._offered = offered
            self.refresh_bindings()
        self.query_one(Facts).show(descriptions.kernel_facts(kernel) if kernel else ())
        if self._simulated:
            counted = descriptions.counter_facts(kernel.result.counters) if kernel else ()
            self.query_one("#counters", Facts).show(counted)
        colour = COPY if kernel and kernel.is_copy else COMPUTE
        for plot in self.query(SamplePlot):
            plot.show(kernel.result.timing if kernel else None, colour)

    @on(TablePanel.Chosen, "#cases")
    def _open_case(self) -> None:
        # The detail screens and their widgets stay out of the first paint.
        from stridewise.tui.screens.case import CaseScreen

        if self.case:
            self.app.push_screen(CaseScreen(self.profile, self.case))

    @on(TablePanel.Chosen, "#kernels")
    def _open_kernel(self) -> None:
        from stridewise.tui.screens.kernel import KernelScreen

        if self.case and (kernel := self.kernels.table.current):
            self.app.push_screen(KernelScreen(self.profile, self.case, kernel))

    async def _keep_following(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.follow()

    def _title(self) -> tuple[str, ...]:
        return self.profile.path.name, *self.profile.environment.title

    def _headlines(self) -> list[Headline]:
        return descriptions.run_headlines(self.profile.totals, self.profile.environment)


def _why_no_kernels(case: CaseResult) -> Content:
    if case.status == "ok":
        return plain("No kernels were recorded.", MUTED)
    return cells.status(case.status, case.reason)


def _kernels_title(case: CaseResult | None) -> Content:
    if case is None:
        return Content("Kernels")
    title = plain(f"Kernels of {cells.case_name(case.name, case.op)}")
    if warning := descriptions.noise_warning(case):
        return Content.assemble(title, " · ", (warning, DOUBTFUL))
    if case.status == "ok" and case.copy_share:
        return Content.assemble(title, " · ", (f"{units.percent(case.copy_share)} in copies", COPY))
    return title
