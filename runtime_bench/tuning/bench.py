"""Verifies and times the candidates for one problem. It lives in a worker, which may crash."""

import functools
from collections.abc import Sequence

import torch

from stridewise.errors import StridewiseError
from stridewise.machine import require_memory
from stridewise.passes.artifact import Artifact
from stridewise.passes.tuning.operands import frozen_position, reference_result, sample_operands
from stridewise.passes.tuning.tasks import Task
from stridewise.runtime_bench.measure.expectation import Expectation, reference_device
from stridewise.runtime_bench.measure.profiling import VERIFYING_BYTES, timed_call
from stridewise.runtime_bench.measure.timing import Call, Effort, time_in_rounds
from stridewise.runtime_bench.profiles.results import Timing
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.torch_session import TorchGpuSession, device_microseconds

# More than a last-level cache holds.
_MOST_EVICTED_BYTES = 2**26
_CALLS_IN_A_ROUND = 10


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
            place = reference_device(kernel.session)
            operands = [operand.to(place) for operand in self._operands]
            self._reference = reference_result(self._task.problem, operands)
        return Expectation(kernel.placed(self._inputs), [self._reference]).check(kernel).fault

    def race(self, artifacts: Sequence[Artifact], effort: Effort) -> list[Timing]:
        kernels = [Kernel(artifact, self._device) for artifact in artifacts]
        inputs = kernels[0].placed(self._inputs)
        if isinstance(kernels[0].session, TorchGpuSession):
            return _race_by_the_cards_clock(kernels, inputs, effort)
        calls = {str(number): timed_call(kernel, inputs) for number, kernel in enumerate(kernels)}
        before: Call | None = self._as_in_a_model if self._other_weights.numel() else None
        return list(time_in_rounds(calls, effort, pause=False, before=before).values())

    def _as_in_a_model(self) -> None:
        """There a layer's weights have left the caches, while its input has just been written."""
        for tensor in self._other_weights, *self._inputs:
            tensor.sum()


def _race_by_the_cards_clock(
    kernels: Sequence[Kernel], inputs: Sequence[torch.Tensor], effort: Effort
) -> list[Timing]:
    """A call costs the host more than most kernels take, and varies by more than they differ."""
    calls = [timed_call(kernel, inputs) for kernel in kernels]
    rounds: list[list[tuple[float, ...]]] = [[] for _ in kernels]
    for _ in range(effort.rounds):
        for call, own in zip(calls, rounds):
            own.append((device_microseconds(call, _CALLS_IN_A_ROUND),))
    return [Timing(tuple(own)) for own in rounds]


@functools.lru_cache(maxsize=1)
def _bench(task: Task, device: str | None, threads: int) -> _Bench:
    torch.set_num_threads(threads)
    return _Bench(task, device)


Place = tuple[Task, str | None, int]


def fault_of(place: Place, artifact: Artifact) -> str | None:
    """Why its result is wrong, or it cannot run."""
    try:
        return _bench(*place).fault_of(artifact)
    except StridewiseError as error:
        return str(error)


def race(place: Place, artifacts: Sequence[Artifact], effort: Effort) -> list[Timing]:
    return _bench(*place).race(artifacts, effort)
