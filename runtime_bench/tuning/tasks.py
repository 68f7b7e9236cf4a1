"""A problem to tune, and its candidates as a bundle holds them. Needs no compiler."""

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
    problem: GemmProblem
    target: Target
    options: Options
    key: Key
    label: str
    # How often the workload launches it.
    count: int = 1
    # The frozen weights of its whole model, which push each layer's out of the caches.
    model_bytes: int = 0
    modules: tuple[str, ...] = ()

    @property
    def cost(self) -> int:
        tensors = (*self.problem.operands, self.problem.result)
        return self.count * rough_cost(self.problem.flops, sum(spec.nbytes for spec in tensors))


@dataclass(frozen=True)
class BundledTask:
    """`members` has each schedule's place in the bundle. The default comes first."""

    task: Task
    members: Mapping[str, int]


def rough_cost(flops: int, nbytes: int) -> int:
    return flops + _FLOPS_FOR_A_BYTE * nbytes


def merged(tasks: Iterable[Task]) -> list[Task]:
    """Each key once, with the counts added up, the costliest first."""
    by_key: dict[Key, Task] = {}
    for task in tasks:
        if earlier := by_key.get(task.key):
            modules = tuple(dict.fromkeys((*earlier.modules, *task.modules)))
            task = replace(earlier, count=earlier.count + task.count, modules=modules)
        by_key[task.key] = task
    return sorted(by_key.values(), key=lambda task: -task.cost)


def bundled_tasks(path: Path) -> tuple[BundledTask, ...]:
    try:
        return from_json(tuple[BundledTask, ...], read_candidate_index(path))
    except TypeError as error:
        raise FileFormatError(f"{path} is damaged: {error}") from None
