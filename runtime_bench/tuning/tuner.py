"""Shares a budget among a workload's problems, and stores each winner as it is found."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stridewise.errors import InvalidValueError, StridewiseError
from stridewise.formats.tunings import Key, Tuning
from stridewise.machine import usable_workers
from stridewise.passes.compiler.tuning_cache import stored_tuning, with_own_file
from stridewise.runtime_bench.devices.registry import device_name
from stridewise.runtime_bench.tuning.search import Search
from stridewise.runtime_bench.tuning.supply import BundledSupply, CompilingSupply, Supply
from stridewise.runtime_bench.tuning.tasks import Task, merged
from stridewise.workers import Pool

USUAL_SECONDS = 30
# Less would go on the default and the final race, with nothing left for a search.
LEAST_SECONDS = 10
# The timeout for a compile, or for the default schedule to run and be verified.
PATIENCE_SECONDS = 1800
_MOST_WORKERS = 16

Result = tuple[Task, Tuning | StridewiseError]


def check_budget(budget: object) -> None:
    """Raise unless the budget is None or a positive, finite number of seconds."""
    if budget is not None and not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise InvalidValueError(f"budget must be a positive number of seconds, got {budget!r}")


def in_tuning_order(found: Iterable[Sequence[Task]], budget: float | None) -> list[Task]:
    """Order tasks by cost, with those already tuned last, so that a second run makes progress.

    `found` is slow to produce, and is read only as far as the budget could reach.
    """
    fresh: list[Task] = []
    again: list[Task] = []
    for tasks in found:
        for task in tasks:
            (again if stored_tuning(task.key, task.target.device_name) else fresh).append(task)
        if budget and len({task.key for task in fresh}) > budget / LEAST_SECONDS:
            break
    return merged(fresh) + merged(again)


def share_of(budget: float | None, tasks: int) -> float:
    """Return the seconds that each of this many tasks gets from a budget."""
    return USUAL_SECONDS if budget is None else max(budget / tasks, min(budget, LEAST_SECONDS))


def new_pool() -> Pool:
    """Return a pool of worker processes for compiling and timing candidates."""
    return Pool(min(usable_workers(2**16), _MOST_WORKERS), PATIENCE_SECONDS)


@dataclass(frozen=True)
class Tuner:
    """Tunes tasks on one device, one after another."""

    device: str | None = None
    # Called with the current task, the number of candidates tried, and the best speed-up so far.
    report: Callable[[Task, int, float], None] = lambda task, tried, speed_up: None
    # To tune without a compiler, these give a bundle and each problem's candidates in it.
    bundle: Path | None = None
    members: Mapping[Key, Mapping[str, int]] = field(default_factory=dict)

    def run(self, tasks: Sequence[Task], budget: float | None) -> Iterator[Result]:
        """Tune each task, store its winner and yield the result, until the budget is spent."""
        if not tasks:
            return
        name = device_name(tasks[0].target, self.device)
        # Fail now, and not after a search, if the tuning file cannot be written.
        with_own_file(lambda file: file.add([]))
        started = time.monotonic()
        with Pool(1, PATIENCE_SECONDS) if self.bundle else new_pool() as pool:
            for done, task in enumerate(tasks):
                left = None if budget is None else budget - (time.monotonic() - started)
                if done and left is not None and left < (2 if self.bundle else LEAST_SECONDS / 2):
                    return
                earlier, seconds = stored_tuning(task.key, name), share_of(left, len(tasks) - done)
                yield task, keep(self.search(task, earlier, pool, name, seconds))

    def search(
        self, task: Task, earlier: Tuning | None, pool: Pool, name: str, seconds: float
    ) -> Tuning | StridewiseError:
        """Search for one task's schedule for `seconds`, and return the tuning or the error.

        The winner of an `earlier` tuning is tried again, and what that rejected is skipped.
        """
        deadline = time.monotonic() + seconds
        self.report(task, 0, 1)
        supply: Supply
        if self.bundle:
            supply = BundledSupply(self.bundle, self.members[task.key])
        else:
            supply = CompilingSupply(task, pool, earlier.schedule if earlier else None)
        known_faults = earlier.rejected if earlier else ()
        try:
            search = Search(task, supply, pool, self.device)
            return search.run(deadline, name, known_faults, partial(self.report, task))
        except StridewiseError as error:
            return error


def keep(outcome: Tuning | StridewiseError) -> Tuning | StridewiseError:
    """Store a successful outcome in the tuning file, and return the outcome either way."""
    if isinstance(outcome, Tuning):
        with_own_file(lambda file: file.add([outcome]))
    return outcome
