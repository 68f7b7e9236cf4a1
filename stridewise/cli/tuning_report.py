"""What `tune` and `cache` print about tuning results."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stridewise.cli.progress import Steps
from stridewise.errors import StridewiseError
from stridewise.formats.tunings import Tuning
from stridewise.runtime_bench.profiles import grid, units
from stridewise.runtime_bench.profiles.grid import Row
from stridewise.runtime_bench.tuning.tasks import Task

TITLES = ("default", "tuned", "speed-up", "tried", "rejected")
_MOST_MODULES = 3


def cells_of(tuning: Tuning) -> tuple[str, ...]:
    """Format a tuning result as the cells that go under `TITLES`."""
    times = map(units.duration, (tuning.default_us, tuning.median_us))
    return (*times, units.speed(tuning.speed_up), str(tuning.tried), str(len(tuning.rejected)))


@contextmanager
def reporting_progress(total: int) -> Iterator[Callable[[Task, int, float], None]]:
    """Show the progress of `total` tuning tasks, and yield the callback that updates it."""
    with Steps(total, long=True) as steps:

        def report(task: Task, tried: int, speed_up: float) -> None:
            if tried:
                steps.detail(f"{task.label}: {tried} tried, best about {units.speed(speed_up)}")
            else:
                steps(task.label)

        yield report


def print_results(
    results: Sequence[tuple[Task, Tuning | StridewiseError]], unreached: bool, path: Path
) -> None:
    """Print a row for each task's outcome, then where the results are stored.

    `unreached` means that the budget ran out before every task had its turn.
    """
    rows, width = [], grid.output_width()
    for task, outcome in results:
        if isinstance(outcome, StridewiseError):
            rows.append(Row(task.label, (), "failed", [str(outcome)], "red"))
        else:
            reasons = dict.fromkeys(each.reason.partition("\n")[0] for each in outcome.rejected)
            notes = [f"rejected: {reason}" for reason in reasons]
            rows.append(Row(task.label, cells_of(outcome), _modules_of(task), notes))
    last = "modules" * any(task.modules for task, _ in results)
    grid.print_lines(grid.grid_lines(Row("kernel", TITLES, last, style="bold"), rows, width))
    speed_ups = [outcome.speed_up for _, outcome in results if isinstance(outcome, Tuning)]
    sentences = [f"Stored {units.counted(len(speed_ups), 'schedule')} in {path}."]
    if len(speed_ups) > 1:
        mean = statistics.geometric_mean(speed_ups)
        sentences.append(f"Speed-up: {units.speed(mean)} (geometric mean).")
    if unreached:
        sentences.append(
            "The budget did not reach every kernel. The same command goes on with the rest."
        )
    print()
    grid.print_lines(line for sentence in sentences for line in grid.paragraph(sentence, width))


def _modules_of(task: Task) -> str:
    named, others = task.modules[:_MOST_MODULES], task.modules[_MOST_MODULES:]
    return ", ".join(named) + f" and {len(others):,} more" * bool(others)


def print_gain(model: str, before_us: float, after_us: float, graphs_only: bool) -> None:
    """Print a model's time before and after tuning, and the speed-up."""
    subject = f"The graphs of {model} took" if graphs_only else f"{model} took"
    times = f"{units.duration(before_us)} before, and now {units.duration(after_us)}"
    speed = units.speed(before_us / after_us)
    grid.print_lines(
        grid.paragraph(f"{subject} {times}: {speed}, timed in turn.", grid.output_width())
    )
