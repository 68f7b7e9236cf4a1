"""Shares a budget among a workload's problems, and stores each winner as it is found."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
# For a compile, or for the default to run and be verified.
PATIENCE_SECONDS = 1800
_MOST_WORKERS = 16

Result = tuple[Task, Tuning | StridewiseError]


def check_budget(budget: object) -> None:
    if budget is not None and not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise InvalidValueError(f"budget must be a positive number of seconds, got {budget!r}")


def in_tuning_order(found: Iterable[Sequence[Task]], budget: float | None) -> list[Task]:
    """The costliest first, but those that were tuned before go last, so that a second run goes on.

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
    return USUAL_SECONDS if budget is None else max(budget / tasks, min(budget, LEAST_SECONDS))


def new_pool() -> Pool:
    return Pool(min(usable_workers(2**16), _MOST_WORKERS), PATIENCE_SECONDS)


@dataclass(frozen=True)
class Tuner:
    device: str | None = None
    # Hears which task is being searched, how many candidates it has tried, and the best speed-up.
    report: Callable[[Task, int, float], None] = lambda task, tried, speed_up: None
    # With no compiler: a bundle, and where in it each problem's candidates are.
    bundle: Path | None = None
    members: Mapping[Key, Mapping[str, int]] = field(default_factory=dict)

    def run(self, tasks: Sequence[Task], budget: float | None) -> Iterator[Result]:
        """Tasks that the budget does not reach give no result."""
        if not tasks:
            return
        name = device_name(tasks[0].target, self.device)
        # Better to learn now than after a search that its result cannot be kept.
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
        """`earlier`'s winner is tried again, and what it rejected is passed over."""
        deadline = time.monotonic() + seconds
        self.report(task, 0, 1)
        supply: Supply
        if self.bundle:
            supply = BundledSupply(self.bundle, self.members[task.key])
        else:
            supply = CompilingSupply(task, pool, earlier.schedule if earlier else None)
        try:
            return Search(task, supply, pool, self.device).run(
                deadline,
                name,
                earlier.rejected if earlier else (),
                lambda tried, speed_up: self.report(task, tried, speed_up),
            )
        except StridewiseError as error:
            return error


def keep(outcome: Tuning | StridewiseError) -> Tuning | StridewiseError:
    if isinstance(outcome, Tuning):
        with_own_file(lambda file: file.add([outcome]))
    return outcome
