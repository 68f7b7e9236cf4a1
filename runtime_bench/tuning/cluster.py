"""Tunes on the workers of a Dask cluster, a problem to a machine at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from stridewise.errors import StridewiseError
from stridewise.passes.tuning.records import Tuning, key_for
from stridewise.passes.tuning.tasks import Task
from stridewise.runtime_bench.measure.dask_workers import (
    map_on_cluster,
    own_worker,
    timing_alone,
)
from stridewise.runtime_bench.runtime.opening import device_name, find_target
from stridewise.runtime_bench.tuning.tuner import Result, Tuner, keep, new_pool, share_of


def tune_on_cluster(
    address: str,
    target: str,
    device: str | None,
    tasks: Sequence[Task],
    budget: float | None,
    complain: Callable[[str], None],
) -> Iterator[Result]:
    """The budget is that of all machines together. Results are stored here, and not there."""
    seconds = share_of(budget, max(len(tasks), 1))
    reached = tasks if budget is None else tasks[: max(round(budget / seconds), 1)]
    search = partial(_search_alone, target, device, seconds)
    for task, outcome in map_on_cluster(address, search, reached, complain):
        yield task, keep(outcome)


def _search_alone(
    target: str, device: str | None, seconds: float, task: Task
) -> Tuning | StridewiseError:
    with timing_alone():
        return own_worker(None).call(_search, target, device, seconds, task)


def _search(name: str, device: str | None, seconds: float, task: Task) -> Tuning | StridewiseError:
    target = find_target(name, device)
    own = replace(task, target=target, key=key_for(task.problem, target, task.options))
    with new_pool() as pool:
        return Tuner(device).search(own, pool, device_name(target, device), seconds)
