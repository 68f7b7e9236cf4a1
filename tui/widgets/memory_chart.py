"""The memory that is alive over a call, and the tensors at its peak."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Sparkline

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.memory import alive_at_the_peak, bytes_over_time
from stridewise.runtime_bench.profiles.results import Lifetime
from stridewise.tui.widgets.facts import Facts

_MOST_TENSORS = 40


class MemoryChart(VerticalScroll):
    """A plot by launch, above a list of the largest tensors at the peak."""

    def __init__(self, lifetimes: Sequence[Lifetime]) -> None:
        super().__init__()
        self._lifetimes = lifetimes

    def compose(self) -> ComposeResult:
        """Yield the plot and the list."""
        curve, alive = bytes_over_time(self._lifetimes), alive_at_the_peak(self._lifetimes)
        plot = Sparkline([0, *curve], classes="panel")
        plot.border_title = (
            f"Intermediates and results, by launch: at most {units.size(max(curve))}"
        )
        yield plot
        facts = [
            (
                units.size(each.nbytes),
                f"{each.origin}, launches {each.first + 1} to {each.last + 1}",
            )
            for each in alive[:_MOST_TENSORS]
        ]
        title = (
            f"{units.counted(len(alive), 'tensor')} alive at launch {curve.index(max(curve)) + 1}"
        )
        yield Facts(title, facts)
