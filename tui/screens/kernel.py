"""The screen of one kernel, which shows why it is slow."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Footer, Static, TabbedContent, TabPane

from stridewise.core.artifact import Listing
from stridewise.errors import StridewiseError
from stridewise.runtime_bench.profiles.ceilings import ceilings_in
from stridewise.runtime_bench.profiles.ceilings_table import ceiling_facts
from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.tui import descriptions
from stridewise.tui.cells import plain
from stridewise.tui.code_lines import listing_lines, without_locations
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.screens.detail import DetailPage
from stridewise.tui.screens.page import PagePart, part_of
from stridewise.tui.tables.kernels import KernelRow, kernel_rows
from stridewise.tui.tables.operands import OPERAND_TABLE
from stridewise.tui.themes import COMPUTE, COPY, MUTED
from stridewise.tui.widgets.ceiling_plots import BandwidthPlot, RooflinePlot
from stridewise.tui.widgets.code_panel import CodePanel
from stridewise.tui.widgets.facts import Facts
from stridewise.tui.widgets.headlines import Headlines
from stridewise.tui.widgets.histogram import Histogram
from stridewise.tui.widgets.sample_sequence import SampleSequence
from stridewise.tui.widgets.small_table import SmallTable
from stridewise.tui.widgets.title_bar import TitleBar

_NO_ROOF = "No roofline: the device had not been probed, or this row's bytes are not known."


class KernelScreen(DetailPage):
    """The details of one launch, in tabs for its summary, IR, assembly and roofline."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "toggle_locations", "Locations", show=False, tooltip="Show or hide locations")
    ]
    case: CaseResult

    def __init__(self, profile: OpenProfile, case: CaseResult, kernel: KernelRow) -> None:
        super().__init__(profile, case)
        self.kernel, self._locations, self._listing = kernel, False, Listing()

    def part(self, focused: bool = False) -> PagePart | None:
        return part_of(self.kernel)

    def compose(self) -> ComposeResult:
        """Read the kernel's listing, and yield the headlines and the tabs."""
        kernel, simulated = self.kernel, self.case.simulated
        ran = self.profile.environment.ran
        self._listing = self.read_code(self.case).listings.get(kernel.dispatch.name, Listing())
        colour = COPY if kernel.is_copy else COMPUTE
        yield TitleBar(kernel.dispatch.name, self.case.name)
        yield Headlines(descriptions.kernel_headlines(kernel, simulated, ran))
        with TabbedContent():
            with TabPane("1 Summary"), VerticalScroll():
                yield Facts("Kernel", descriptions.kernel_facts(kernel, self._listing.assembly))
                yield SmallTable("Operands", OPERAND_TABLE, kernel.dispatch.operands)
                if simulated:
                    counted = descriptions.counter_facts(kernel.result.counters)
                    yield Facts(descriptions.COUNTERS, counted)
                elif ran:
                    with Horizontal(classes="plots"):
                        yield Histogram(kernel.result.timing, colour)
                        yield SampleSequence(kernel.result.timing, colour)
                if resources := descriptions.resource_facts(kernel):
                    yield Facts("Static resources, from the compiler", resources)
            yield TabPane("2 IR", CodePanel("mlir", id="ir"))
            yield TabPane("3 Assembly", CodePanel("assembly", id="assembly"))
            if ran and not simulated:
                with TabPane("4 Roofline"), VerticalScroll():
                    yield from self._roofline()
        yield Footer(compact=True)

    def _roofline(self) -> ComposeResult:
        kernel = self.kernel
        if not kernel.roof:
            yield Static(plain(_NO_ROOF, MUTED), classes="panel")
            return
        try:
            extras = self.profile.reader.extras()
        except StridewiseError as error:
            self.complain(error)
            extras = {}
        ceilings = ceilings_in(extras, self.case.device or self.profile.environment.device)
        limits = descriptions.roof_facts(kernel, kernel.roof)
        yield Facts("The least time that the device allows", limits)
        with Horizontal(classes="ceilings"):
            yield RooflinePlot(kernel.roof, kernel, kernel_rows(self.case))
            if ceilings:
                yield BandwidthPlot(ceilings.read_gbps, kernel)
        if ceilings:
            yield Facts("The device's ceilings", ceiling_facts(ceilings))

    def on_mount(self) -> None:
        """Fill the IR and the assembly tabs."""
        self._show("#assembly", "As it left IREE's code generator", self._listing.assembly or "")
        self._show_ir()

    def action_toggle_locations(self) -> None:
        """Show or hide the source locations in the IR."""
        self._locations = not self._locations
        self._show_ir()

    def _show_ir(self) -> None:
        ir = self._listing.ir or ""
        text = ir if self._locations else without_locations(ir)
        self._show("#ir", "As it entered IREE's code generator", text)

    def _show(self, selector: str, title: str, text: str) -> None:
        panel = self.query_one(selector, CodePanel)
        panel.show(title, listing_lines(text), "Not recorded for this kernel.")
