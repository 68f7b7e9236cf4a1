"""Formats the check's verdict, with a row for each group of cases."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.text import Text

from stridewise.runtime_bench.check.case import CheckCase
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.grid import Row, grid_lines, paragraph
from stridewise.runtime_bench.profiles.results import DIRECT, CaseResult

_TITLES = ("right", "not reached", "vs torch", "worst", "kernels alone", "vs Inductor")


@dataclass
class Summary:
    """All cases of a check, and the results of those that were reached."""

    cases: Sequence[CheckCase]
    reached: list[tuple[CheckCase, CaseResult]] = field(default_factory=list)

    @property
    def faults(self) -> Counter[str]:
        """The number of cases that fail the check, by cause."""
        causes = (
            "without a peer's time" if case.lacks_a_peer(result) else result.status
            for case, result in self.reached
        )
        return Counter(cause for cause in causes if cause != "ok")

    def lines(self, width: int | None) -> Iterator[Text]:
        """Yield the table of groups and then the verdict, fitted to `width` columns."""
        groups = Counter(case.group for case in self.cases)
        yield Text()
        rows = [self._row(group, count) for group, count in groups.items()]
        yield from grid_lines(Row("group", _TITLES, style="bold"), rows, width)
        yield Text()
        if left := len(self.cases) - len(self.reached):
            done = {case.name for case, _ in self.reached}
            following = next(case.name for case in self.cases if case.name not in done)
            yield from paragraph(
                f"The budget ran out with {units.counted(left, 'case')} not reached, from "
                f"{following} on. A larger --budget goes further, and --list names them all.",
                width,
            )
        if faults := ", ".join(f"{count} {cause}" for cause, count in self.faults.items()):
            yield from paragraph(f"The check failed: {faults}.", width, "bold red")
        else:
            right = units.counted(len(self.reached), "case")
            yield from paragraph(f"The check passed: {right}, all right.", width, "bold")

    def _row(self, group: str, count: int) -> Row:
        results = [result for case, result in self.reached if case.group == group]
        right = sum(result.status == "ok" for result in results)
        torchs, inductors = (_speeds(results, inductor) for inductor in (False, True))
        kernels = list(filter(None, (result.kernel_speed for result in results)))
        speeds = _mean(torchs), min(torchs, default=None), _mean(kernels), _mean(inductors)
        cells = f"{right} of {len(results)}", str(count - len(results)), *map(units.speed, speeds)
        return Row(group, cells)


def _speeds(results: Sequence[CaseResult], inductor: bool) -> list[float]:
    """Return our speed-ups over Inductor, or else over eager torch on whichever device it ran."""
    speeds = (
        result.speed_against(way)
        for result in results
        for way in result.timings
        if way != DIRECT and way.startswith("inductor") == inductor
    )
    return list(filter(None, speeds))


def _mean(speeds: Sequence[float]) -> float | None:
    return statistics.geometric_mean(speeds) if speeds else None
