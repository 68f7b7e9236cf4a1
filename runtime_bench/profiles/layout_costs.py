"""What each layout costs, over the convolutions that a run has in several."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable

from stridewise.runtime_bench.profiles.results import CaseResult

_LAYOUTS = ("input_layout", "weight_layout", "output_layout")


def layout_costs(cases: Iterable[CaseResult]) -> dict[str, tuple[float, int]]:
    """For each, its time over the same problem's best as a geometric mean, and over how many."""
    problems: dict[str, dict[str, float]] = defaultdict(dict)
    for case in cases:
        if case.op == "conv" and case.signature and case.median_us:
            rest = {name: value for name, value in case.signature.items() if name not in _LAYOUTS}
            layouts = [str(case.signature.get(name)) for name in _LAYOUTS]
            name = "/".join(layouts if len(set(layouts)) > 1 else layouts[:1])
            problems[json.dumps(rest, sort_keys=True)][name] = case.median_us
    ratios = defaultdict(list)
    for times in problems.values():
        for name, median in times.items() if len(times) > 1 else ():
            ratios[name].append(median / min(times.values()))
    return {name: (statistics.geometric_mean(each), len(each)) for name, each in ratios.items()}
