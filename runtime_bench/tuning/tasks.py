"""Describes a problem to tune, and its candidates in a bundle. Needs no compiler."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from stridewise.core.artifact import Options
from stridewise.core.serialization import from_json
from stridewise.core.targets import Target
from stridewise.errors import FileFormatError
from stridewise.formats.bundle import read_candidate_index
from stridewise.formats.tunings import Key
from stridewise.passes.kernels.gemm.problem import GemmProblem

# The operations that take about as long as moving a byte, on processors and GPUs alike.
_FLOPS_FOR_A_BYTE = 10


@dataclass(frozen=True)
class Task:
    """A problem to tune for one target, and how much it matters to its workload."""

    problem: GemmProblem
    target: Target
    options: Options
    key: Key
    label: str
    # How often the workload launches it.
    count: int = 1
    # The bytes of its whole model's frozen weights, which evict each layer's from the caches.
    model_bytes: int = 0
    modules: tuple[str, ...] = ()

    @property
    def cost(self) -> int:
        """A rough estimate of the time of all its launches, for ordering tasks."""
        tensors = (*self.problem.operands, self.problem.result)
        return self.count * rough_cost(self.problem.flops, sum(spec.nbytes for spec in tensors))


@dataclass(frozen=True)
class BundledTask:
    """A task whose candidates are precompiled in a bundle.

    `members` maps each schedule to its index in the bundle. The default comes first.
    """

    task: Task
    members: Mapping[str, int]


def rough_cost(flops: int, nbytes: int) -> int:
    """Estimate the time of a launch, in units of one floating-point operation."""
    return flops + _FLOPS_FOR_A_BYTE * nbytes


def merged(tasks: Iterable[Task]) -> list[Task]:
    """Merge tasks that share a key, adding their counts, and sort the costliest first."""
    by_key: dict[Key, Task] = {}
    for task in tasks:
        if earlier := by_key.get(task.key):
            modules = tuple(dict.fromkeys((*earlier.modules, *task.modules)))
            task = replace(earlier, count=earlier.count + task.count, modules=modules)
        by_key[task.key] = task
    return sorted(by_key.values(), key=lambda task: -task.cost)


def bundled_tasks(path: Path) -> tuple[BundledTask, ...]:
    """Read the tasks whose candidates the bundle at `path` holds."""
    try:
        return from_json(tuple[BundledTask, ...], read_candidate_index(path))
    except TypeError as error:
        raise FileFormatError(f"{path} is damaged: {error}") from None
