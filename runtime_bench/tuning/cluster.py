"""Tunes on the workers of a Dask cluster. Each machine searches one problem at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from stridewise.errors import StridewiseError
from stridewise.formats.tuning_file import TuningFile
from stridewise.formats.tunings import Tuning
from stridewise.passes.compiler.tuning_cache import with_own_file
from stridewise.runtime_bench.devices.registry import device_name, find_target
from stridewise.runtime_bench.measure.dask_workers import map_on_cluster, own_worker, timing_alone
from stridewise.runtime_bench.runtime.precision import on_target
from stridewise.runtime_bench.tuning.tasks import Task
from stridewise.runtime_bench.tuning.tuner import Result, Tuner, keep, new_pool, share_of


def tune_on_cluster(
    address: str,
    target: str,
    device: str | None,
    tasks: Sequence[Task],
    budget: float | None,
    complain: Callable[[str], None],
) -> Iterator[Result]:
    """Tune tasks on the cluster at `address`, and yield each result.

    The budget is for all machines together. Results are stored on the client, and not on the
    workers.
    """
    seconds = share_of(budget, max(len(tasks), 1))
    reached = tasks if budget is None else tasks[: max(round(budget / seconds), 1)]
    stored = with_own_file(TuningFile.all)
    work = ((task, [t for t in stored if t.key.problem == task.key.problem]) for task in reached)
    search = partial(_search_alone, target, device, seconds)
    for (task, _), outcome in map_on_cluster(address, search, work, complain):
        yield task, keep(outcome)


def _search_alone(
    target: str, device: str | None, seconds: float, work: tuple[Task, list[Tuning]]
) -> Tuning | StridewiseError:
    with timing_alone():
        return own_worker(None).call(_search, target, device, seconds, *work)


def _search(
    target_name: str, device: str | None, seconds: float, task: Task, stored: list[Tuning]
) -> Tuning | StridewiseError:
    """Tune a task on this machine. `stored` has the client's results for it, from any machine."""
    target = find_target(target_name, device)
    options = on_target(task.options, target)
    from stridewise.passes.targets.registry import backend_for

    generator = backend_for(target, options).generator_for(task.problem)
    name, key = device_name(target, device), generator.tuning_key(task.problem)
    earlier = next((each for each in stored if (each.key, each.device) == (key, name)), None)
    with new_pool() as pool:
        own = replace(task, target=target, options=options, key=key)
        return Tuner(device).search(own, earlier, pool, name, seconds)
