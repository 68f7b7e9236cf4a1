"""One kernel: why is it slow?"""

from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Footer, TabbedContent, TabPane

from stridewise.passes.artifact import Listing
from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.tui import descriptions
from stridewise.tui.code_lines import listing_lines
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.screens.detail import DetailPage
from stridewise.tui.tables.kernels import KernelRow
from stridewise.tui.tables.operands import OPERAND_TABLE
from stridewise.tui.themes import COMPUTE, COPY
from stridewise.tui.widgets.code_panel import CodePanel
from stridewise.tui.widgets.facts import Facts
from stridewise.tui.widgets.headlines import Headlines
from stridewise.tui.widgets.histogram import Histogram
from stridewise.tui.widgets.sample_sequence import SampleSequence
from stridewise.tui.widgets.small_table import SmallTable
from stridewise.tui.widgets.title_bar import TitleBar


class KernelScreen(DetailPage):
    case: CaseResult

    def __init__(self, profile: OpenProfile, case: CaseResult, kernel: KernelRow) -> None:
        super().__init__(profile, case)
        self.kernel = kernel

    def compose(self) -> ComposeResult:
        kernel = self.kernel
        colour = COPY if kernel.is_copy else COMPUTE
        yield TitleBar(kernel.dispatch.name, self.case.name)
        yield Headlines(descriptions.kernel_headlines(kernel))
        with TabbedContent():
            with TabPane("1 Summary"), VerticalScroll():
                yield Facts("Kernel", descriptions.kernel_facts(kernel))
                yield SmallTable("Operands", OPERAND_TABLE, kernel.dispatch.operands)
                with Horizontal(classes="plots"):
                    yield Histogram(kernel.timing, colour)
                    yield SampleSequence(kernel.timing, colour)
                if resources := descriptions.resource_facts(kernel):
                    yield Facts("Static resources, from the compiler", resources)
            yield TabPane("2 IR", CodePanel("mlir", id="ir"))
            yield TabPane("3 Assembly", CodePanel("assembly", id="assembly"))
        yield Footer(compact=True)

    def on_mount(self) -> None:
        listing = self.read_code(self.case).listings.get(self.kernel.dispatch.name, Listing())
        for selector, title, text in (
            ("#ir", "As it entered IREE's code generator", listing.ir),
            ("#assembly", "As it left IREE's code generator", listing.assembly),
        ):
            panel = self.query_one(selector, CodePanel)
            panel.show(title, listing_lines(text or ""), "Not recorded for this kernel.")
