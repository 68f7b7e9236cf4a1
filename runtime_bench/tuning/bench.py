"""Verifies and times one problem's candidates. It runs in a worker, since they may crash."""

import functools
from collections.abc import Sequence

import torch

from stridewise.core.artifact import Artifact
from stridewise.errors import StridewiseError
from stridewise.machine import require_memory
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.measure.expectation import Expectation
from stridewise.runtime_bench.measure.profiling import VERIFYING_BYTES, timed_call
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.profiles.results import Timing
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.tuning.operands import (
    frozen_position,
    reference_result,
    sample_operands,
)
from stridewise.runtime_bench.tuning.tasks import Task

# This is more than a last-level cache holds.
_MOST_EVICTED_BYTES = 2**26


class _Bench:
    def __init__(self, task: Task, device: str | None) -> None:
        problem = task.problem
        needed = VERIFYING_BYTES * sum(s.elements for s in (*problem.operands, problem.result))
        require_memory(needed // 2, "the tensors and their float64 reference")
        self._task, self._device = task, device
        self._operands = sample_operands(problem)
        frozen = frozen_position(problem, task.target)
        self._inputs = [tensor for at, tensor in enumerate(self._operands) if at != frozen]
        self._reference: torch.Tensor | None = None
        others = 0 if frozen is None else task.model_bytes - problem.operands[frozen].nbytes
        self._other_weights = torch.ones(min(others, _MOST_EVICTED_BYTES) // 4, device="cpu")

    def fault_of(self, artifact: Artifact) -> str | None:
        kernel = Kernel(artifact, self._device)
        if self._reference is None:
            place = kernel.session.reference_device()
            operands = [operand.to(place) for operand in self._operands]
            self._reference = reference_result(self._task.problem, operands)
        return Expectation(kernel.placed(self._inputs), [self._reference]).check(kernel).fault

    def race(self, artifacts: Sequence[Artifact], effort: Effort) -> list[Timing]:
        kernels = [Kernel(artifact, self._device) for artifact in artifacts]
        inputs = kernels[0].placed(self._inputs)
        calls = {str(number): timed_call(kernel, inputs) for number, kernel in enumerate(kernels)}
        # A call may cost the host more than most kernels take, and vary by more than they differ.
        if timer := kernels[0].clock.device_timer:
            rounds = [[(timer(call),) for call in calls.values()] for _ in range(effort.rounds)]
            return list(map(Timing, zip(*rounds)))
        before: Call | None = self._as_in_a_model if self._other_weights.numel() else None
        return list(time_in_rounds(calls, effort, pause=False, before=before).values())

    def _as_in_a_model(self) -> None:
        """Set the caches as they are in a model: a layer's weights evicted, and its input warm."""
        for tensor in self._other_weights, *self._inputs:
            tensor.sum()


@functools.lru_cache(maxsize=1)
def _bench(task: Task, device: str | None, threads: int) -> _Bench:
    torch.set_num_threads(threads)
    return _Bench(task, device)


# A task, a device URI and a number of threads, which identify a worker's bench.
Place = tuple[Task, str | None, int]


def fault_of(place: Place, artifact: Artifact) -> str | None:
    """Return why a candidate cannot run or gives a wrong result, or None if it is right."""
    try:
        return _bench(*place).fault_of(artifact)
    except StridewiseError as error:
        return str(error)


def race(place: Place, artifacts: Sequence[Artifact], effort: Effort) -> list[Timing]:
    """Time the candidates in alternating rounds, and return a timing for each."""
    return _bench(*place).race(artifacts, effort)
