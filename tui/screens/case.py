"""The screen of one case: what a call costs beyond its kernels, its memory, and its passes."""

from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Footer, TabbedContent, TabPane

from stridewise.runtime_bench.profiles.results import DIRECT, STEP, CaseResult
from stridewise.tui import descriptions
from stridewise.tui.cells import case_name
from stridewise.tui.screens.detail import DetailPage
from stridewise.tui.tables.ways import WAY_TABLE, way_rows
from stridewise.tui.widgets.facts import Facts
from stridewise.tui.widgets.headlines import Headlines
from stridewise.tui.widgets.histogram import Histogram
from stridewise.tui.widgets.pass_browser import PassBrowser
from stridewise.tui.widgets.sample_sequence import SampleSequence
from stridewise.tui.widgets.small_table import SmallTable
from stridewise.tui.widgets.title_bar import TitleBar


class CaseScreen(DetailPage):
    """The details of one case, in tabs for its summary, its passes and its set-up."""

    case: CaseResult

    def compose(self) -> ComposeResult:
        """Yield the headlines and the tabs, leaving out the timings if the case was not timed."""
        case, timed = self.case, self.profile.environment.ran and not self.case.simulated
        timing = case.timings.get(DIRECT) if case.status == "ok" else None
        yield TitleBar(case_name(case.name, case.op), self.profile.path.name)
        yield Headlines(descriptions.case_headlines(case, self.profile.environment))
        with TabbedContent():
            with TabPane("1 Summary"), VerticalScroll():
                yield Facts("Case", descriptions.case_facts(case))
                if timed:
                    yield SmallTable("Ways of calling", WAY_TABLE, way_rows(case))
                # A step has one plan for each of its programs.
                if case.op != STEP:
                    yield Facts("Memory plan", descriptions.memory_facts(case))
                if timed:
                    with Horizontal(classes="plots"):
                        yield Histogram(timing)
                        yield SampleSequence(timing)
            yield TabPane("2 Passes", PassBrowser(self.read_code(case).stages))
            with TabPane("3 Setup"), VerticalScroll():
                if signature := descriptions.signature_facts(case):
                    yield Facts("Signature", signature)
                yield Facts("Environment", descriptions.environment_facts(self.profile.environment))
        yield Footer(compact=True)
