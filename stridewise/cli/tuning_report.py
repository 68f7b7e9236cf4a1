"""What `tune` and `cache` print about tuning results."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stridewise.cli.progress import Steps
from stridewise.errors import StridewiseError
from stridewise.passes.compiler.tunings import Tuning
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.grid import (
    Row,
    grid_lines,
    output_width,
    paragraph,
    print_lines,
)
from stridewise.runtime_bench.tuning.tasks import Task

TITLES = ("default", "tuned", "speed-up", "tried", "rejected")


def cells_of(tuning: Tuning) -> tuple[str, ...]:
    times = map(units.duration, (tuning.default_us, tuning.median_us))
    return (*times, units.speed(tuning.speed_up), str(tuning.tried), str(len(tuning.rejected)))


@contextmanager
def reporting_progress(total: int) -> Iterator[Callable[[Task, int, float], None]]:
    with Steps(total) as steps:

        def report(task: Task, tried: int, speed_up: float) -> None:
            if tried:
                steps.detail(f"{task.label}: {tried} tried, best about {units.speed(speed_up)}")
            else:
                steps(task.label)

        yield report


def print_results(
    results: Sequence[tuple[Task, Tuning | StridewiseError]], unreached: bool, path: Path
) -> None:
    rows, width = [], output_width()
    for task, outcome in results:
        if isinstance(outcome, StridewiseError):
            rows.append(Row(task.label, (), "failed", [str(outcome)], "red"))
        else:
            reasons = dict.fromkeys(each.reason.partition("\n")[0] for each in outcome.rejected)
            rows.append(
                Row(task.label, cells_of(outcome), notes=[f"rejected: {r}" for r in reasons])
            )
    print_lines(grid_lines(Row("kernel", TITLES, style="bold"), rows, width))
    speed_ups = [outcome.speed_up for _, outcome in results if isinstance(outcome, Tuning)]
    sentences = [f"Stored {units.counted(len(speed_ups), 'schedule')} in {path}."]
    if len(speed_ups) > 1:
        sentences += [
            f"Speed-up: {units.speed(statistics.geometric_mean(speed_ups))} (geometric mean)."
        ]
    if unreached:
        sentences += [
            "The budget did not reach every kernel. The same command goes on with the rest."
        ]
    print()
    print_lines(line for sentence in sentences for line in paragraph(sentence, width))
