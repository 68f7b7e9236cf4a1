"""Log-log plots of the roofline, and of the bandwidth curve behind it."""

import math
from collections.abc import Callable, Sequence

from textual.color import Color
from textual_plotext import PlotextPlot

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.ceilings import Point, Roof
from stridewise.tui.tables.kernels import KernelRow

Spot = tuple[float, float]

SELECTED, OTHER = "◆", "·"
_TICKS = 5


class _LogPlot(PlotextPlot):
    DEFAULT_CLASSES = "panel"

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda theme: self._redraw())
        self._redraw()

    def draw(self) -> None:
        raise NotImplementedError

    def _redraw(self) -> None:
        self.plt.clear_data()
        self.draw()
        self.refresh()

    def mark(self, spots: Sequence[Spot], marker: str, colour: str, line: bool = False) -> None:
        if drawable := _logarithms(spots):
            rgb = Color.parse(self.app.theme_variables[colour]).rgb
            xs, ys = map(list, zip(*drawable))
            (self.plt.plot if line else self.plt.scatter)(xs, ys, marker=marker, color=rgb)

    def frame(self, spots: Sequence[Spot], x_label: Callable[[float], str], x_base: int) -> None:
        if drawable := _logarithms(spots):
            xs, ys = zip(*drawable)
            x_ticks, y_ticks = _ticks(xs, x_base), _ticks(ys, 2)
            self.plt.xticks(x_ticks, [x_label(2**tick) for tick in x_ticks])
            self.plt.yticks(y_ticks, [f"{2**tick:g}" for tick in y_ticks])
            self.plt.ylim(y_ticks[0], y_ticks[-1])


class RooflinePlot(_LogPlot):
    """A plot of a case's kernels under the selected kernel's roof.

    The others may have a higher roof, if they fit in a cache.
    """

    BORDER_TITLE = "Roofline: GFLOP/s by operations for each byte"
    BORDER_SUBTITLE = f"{SELECTED} this kernel  {OTHER} the case's others"

    def __init__(self, roof: Roof, selected: KernelRow, kernels: Sequence[KernelRow]) -> None:
        super().__init__()
        self._roof, self._selected = roof, _spots([selected])
        self._others = _spots([kernel for kernel in kernels if kernel != selected])

    def draw(self) -> None:
        peak, gbps = self._roof.peak_gflops, self._roof.gbps
        spots, ridge = [*self._others, *self._selected], peak / gbps
        left = min([ridge / 8, *(x / 2 for x, _ in spots)])
        right = max([ridge * 8, *(x * 2 for x, _ in spots)])
        roof = [(left, left * gbps), (ridge, peak), (right, peak)]
        self.frame([*roof, *spots], "{:g}".format, 2)
        self.mark(roof, "braille", "primary", line=True)
        self.mark(self._others, OTHER, "foreground")
        self.mark(self._selected, SELECTED, "accent")


class BandwidthPlot(_LogPlot):
    """A plot of the device's read bandwidth by working set, with the selected kernel marked."""

    BORDER_TITLE = "Read GB/s by working set"
    BORDER_SUBTITLE = f"{SELECTED} what this kernel moves"

    def __init__(self, curve: Sequence[Point], selected: KernelRow) -> None:
        super().__init__()
        self._curve = [(point.bytes, point.value) for point in curve]
        roof, median = selected.roof, selected.median_us
        self._selected = [(roof.bytes, roof.bytes / median / 1e3)] if roof and median else []

    def draw(self) -> None:
        self.frame([*self._curve, *self._selected], _size, 4)
        self.mark(self._curve, "braille", "primary", line=True)
        self.mark(self._selected, SELECTED, "accent")


def _spots(kernels: Sequence[KernelRow]) -> list[Spot]:
    return [
        (kernel.roof.flops / kernel.roof.bytes, kernel.roof.flops / kernel.median_us / 1e3)
        for kernel in kernels
        if kernel.roof and kernel.roof.flops and kernel.median_us
    ]


def _logarithms(spots: Sequence[Spot]) -> list[Spot]:
    return [(math.log2(x), math.log2(y)) for x, y in spots if 0 < x < 2**99 and 0 < y < 2**99]


def _ticks(exponents: Sequence[float], base: int) -> list[float]:
    """Return the log2 of evenly spaced powers of `base` that enclose the log2 `exponents`."""
    unit = int(math.log2(base))
    low, high = math.floor(min(exponents) / unit), math.ceil(max(exponents) / unit)
    step = max(math.ceil((high - low) / _TICKS), 1)
    return [unit * power for power in range(low, max(high, low + 1) + step, step)]


def _size(nbytes: float) -> str:
    number, _, unit = units.size(round(nbytes)).partition(" ")
    return f"{float(number):g} {unit}"
