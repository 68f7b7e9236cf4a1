"""Sums up a run a case at a time, so that a long one need not be held in memory."""

import heapq
import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from stridewise.runtime_bench.profiles.results import DIRECT, EAGER, CaseResult

_COSTLIEST_KEPT = 5
_LAYOUTS = ("input_layout", "weight_layout", "output_layout")


class Cost(NamedTuple):
    """The total time of a case over all its calls in the workload."""

    microseconds: float
    name: str
    calls: int


class Totals:
    """Running statistics of a run's cases, for the summary under its table."""

    def __init__(self, cases: Iterable[CaseResult] = ()) -> None:
        self.statuses: Counter[str] = Counter()
        self.microseconds = 0.0
        # Launches that have a schedule, and those among them whose schedule was tuned.
        self.scheduled = self.tuned = 0
        self.above_roof = self.noisy = 0
        self.widest_spread = 0.0
        self.costliest: list[Cost] = []
        # By the device of a trace: the recorded time of the cases that were timed, and ours.
        self.recorded: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0])
        # For each other way of calling, the sum of the logarithms of our speeds, and their number.
        self._speeds = {EAGER: (0.0, 0)}
        self._by_layout: dict[str, dict[str, float]] = defaultdict(dict)
        for case in cases:
            self.add(case)

    @property
    def ways(self) -> list[str]:
        """The other ways of calling that get a column in the table.

        Eager torch always gets one, unless torch ran on another device.
        """
        elsewhere = any(way.startswith("torch-") for way in self._speeds)
        return [way for way, (_, n) in self._speeds.items() if n or way != EAGER or not elsewhere]

    def add(self, case: CaseResult) -> None:
        """Count one more case in the statistics."""
        self.statuses[case.standing] += 1
        self.noisy += case.is_noisy
        self.widest_spread = max(self.widest_spread, case.widest_spread)
        self.scheduled += sum(bool(kernel.dispatch.schedule) for kernel in case.kernels)
        self.tuned += sum(kernel.dispatch.tuned for kernel in case.kernels)
        self.above_roof += sum((kernel.roofline or 0) > 1 for kernel in case.kernels)
        for way in (way for way in case.timings if way != DIRECT):
            logs, count = self._speeds.setdefault(way, (0.0, 0))
            if speed := case.speed_against(way):
                self._speeds[way] = logs + math.log(speed), count + 1
        if not (median := case.median_us):
            return
        cost = Cost(case.count * median, case.name, case.count)
        self.microseconds += cost.microseconds
        if case.recorded:
            self.recorded[case.recorded.device][0] += case.count * case.recorded.each_us
            self.recorded[case.recorded.device][1] += cost.microseconds
        self.costliest = heapq.nlargest(_COSTLIEST_KEPT, [*self.costliest, cost], lambda c: c[0])
        if case.op == "conv" and case.signature:
            rest = {name: value for name, value in case.signature.items() if name not in _LAYOUTS}
            layouts = [str(case.signature.get(name)) for name in _LAYOUTS]
            name = "/".join(layouts if len(set(layouts)) > 1 else layouts[:1])
            self._by_layout[json.dumps(rest, sort_keys=True)][name] = median

    def speeds(self) -> dict[str, tuple[float, int]]:
        """Return our geometric mean speed against each way of calling, and the number of cases."""
        return {way: (math.exp(logs / n), n) for way, (logs, n) in self._speeds.items() if n}

    def layout_costs(self) -> dict[str, tuple[float, int]]:
        """Return each layout's time over that of the best layout for the same convolution.

        Each value is a geometric mean, and the number of problems that it covers.
        """
        ratios = defaultdict(list)
        for times in self._by_layout.values():
            for name, median in times.items() if len(times) > 1 else ():
                ratios[name].append(median / min(times.values()))
        return {name: (statistics.geometric_mean(each), len(each)) for name, each in ratios.items()}
