"""The screen of one model, which shows the modules that the time goes to, and when."""

from textual import on
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Footer, TabbedContent, TabPane

from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.tui import descriptions
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.screens.detail import DetailPage
from stridewise.tui.screens.kernel import KernelScreen
from stridewise.tui.screens.page import PagePart, part_at
from stridewise.tui.tables.kernels import KernelRow, kernel_rows
from stridewise.tui.tables.untimed import kernels_table_for
from stridewise.tui.widgets.headlines import Headlines
from stridewise.tui.widgets.memory_chart import MemoryChart
from stridewise.tui.widgets.table_panel import TablePanel
from stridewise.tui.widgets.timeline import Timeline
from stridewise.tui.widgets.title_bar import TitleBar


class ModelScreen(DetailPage):
    """A model's launches as a tree of modules, grouped by class, and on a timeline."""

    AUTO_FOCUS = "#tree Table"
    case: CaseResult

    def __init__(self, profile: OpenProfile, case: CaseResult) -> None:
        super().__init__(profile, case)
        self._rows = kernel_rows(case)
        ours = (row for row in self._rows if row.kind != "host")
        self._slowest = max(ours, key=lambda row: row.share or 0, default=None)
        self.modules = self._panel("Modules", "tree", "module", self._slowest)
        self._by_class = self._panel("By class, or else by op", "classes", "class", None)

    def _panel(
        self, title: str, id: str, way: str, open_at: KernelRow | None
    ) -> TablePanel[KernelRow]:
        """Return a table of launches grouped by `way`, with only the groups of `open_at` open."""
        panel = TablePanel(title, kernels_table_for(self.profile.environment), self._rows, id=id)
        model = panel.table.model
        model.grouping = way
        opened = model.path_of(open_at) if open_at else ()
        paths = map(model.path_of, self._rows)
        groups = (path[: n + 1] for path in paths for n in range(len(path)))
        model.folded = {path for path in groups if path != opened[: len(path)]}
        model.arrange()
        return panel

    def compose(self) -> ComposeResult:
        """Yield the headlines and the tabs, with a timeline only if the model was timed."""
        yield TitleBar(self.case.name, self.profile.path.name)
        yield Headlines(descriptions.case_headlines(self.case, self.profile.environment))
        with TabbedContent():
            yield TabPane("1 Tree", self.modules)
            yield TabPane("2 Classes", self._by_class)
            if self.case.median_us:
                with TabPane("3 Timeline"), VerticalScroll(classes="panel") as frame:
                    frame.border_title = (
                        "One call" if self.case.recording else "The medians, end to end"
                    )
                    yield Timeline(self.case, self._rows)
            if self.case.lifetimes:
                number = 4 if self.case.median_us else 3
                yield TabPane(f"{number} Memory", MemoryChart(self.case.lifetimes))
        yield Footer(compact=True)

    def on_mount(self) -> None:
        """Put the cursor on the slowest launch."""
        self.call_after_refresh(self.modules.table.seek, lambda row: row is self._slowest)

    def part(self, focused: bool = False) -> PagePart | None:
        panels = (panel for panel in (self.modules, self._by_class) if panel.has_focus_within)
        panel = next(panels, None)
        return part_at(panel.table) if panel else None

    @on(TablePanel.Moved)
    def _offer_keys(self) -> None:
        self.refresh_bindings()

    @on(TablePanel.Chosen)
    def _open_kernel(self, event: TablePanel.Chosen) -> None:
        if kernel := event.control.table.current:
            self.app.push_screen(KernelScreen(self.profile, self.case, kernel))
