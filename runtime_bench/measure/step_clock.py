"""Attributes a step's time to each kernel, each op that is left to torch, and the host."""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from stridewise.core.artifact import Dispatch
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.measure.profiling import copy_rows, kernel_results, thinned
from stridewise.runtime_bench.measure.timing import without_warm_up
from stridewise.runtime_bench.profiles.ceilings import Ceilings
from stridewise.runtime_bench.profiles.results import KernelResult, Timing
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.parts import Compiled, Part, listening

# On a device whose kernels cannot be watched during the step.
_SEPARATE_CALLS = 5


class PartCall(NamedTuple):
    """One call that a step makes, of a compiled graph or of an op that is left to torch."""

    part: Part
    # The arguments are kept only for a compiled part.
    args: Sequence[torch.Tensor]

    @property
    def phase(self) -> str:
        """The name of the phase that the call's rows are listed under."""
        return self.part.kernel.name if isinstance(self.part, Compiled) else self.part.phase


def untimed_rows(call: PartCall) -> list[KernelResult]:
    """Return a call's rows without times: one for each launch, or one for an op left to torch."""
    if isinstance(call.part, Compiled):
        return [replace(row, phase=call.phase) for row in kernel_results(call.part.sized)]
    return [KernelResult(call.part.dispatch, phase=call.phase, runs_in="torch")]


class StepClock:
    """A callable that runs the step, and records when each of its parts starts and ends.

    On a GPU it synchronizes around each part, which slows the step.
    """

    def __init__(self, step: Call, calls: Sequence[PartCall], on_gpu: bool) -> None:
        self._step, self._calls, self._on_gpu = step, calls, on_gpu
        self._kernels = [c.part.kernel if isinstance(c.part, Compiled) else None for c in calls]
        self._watched: dict[Kernel, list[list[float]]] = {}
        # For each step, when it started, when each part started and ended, and when it ended.
        self._marks: list[list[float]] = []

    @contextmanager
    def watching(self, steps: int) -> Iterator[None]:
        """Record the times of parts and launches within this context, for up to `steps` steps."""
        with ExitStack() as stack:
            for kernel, uses in Counter(filter(None, self._kernels)).items():
                self._watched[kernel] = stack.enter_context(kernel.clock.watching(uses * steps))
            stack.enter_context(listening(self._around))
            yield

    def __call__(self) -> None:
        self._marks.append([])
        self._mark()
        self._step()
        self._mark()

    @contextmanager
    def _around(self, part: Part, args: Sequence[Any]) -> Iterator[None]:
        self._mark()
        yield
        self._mark()

    def _mark(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        self._marks[-1].append(time.perf_counter() * 1e6)

    def rows(self, timing: Timing, ceilings: Ceilings | None) -> list[KernelResult]:
        """Return a timed row for each launch, each torch op and each stretch of host time.

        `timing` is that of this clock's calls. On a GPU the host's time overlaps the device's, so
        the host gets no rows.
        """
        rows, end = [], 0
        for phase, run in itertools.groupby(enumerate(self._calls), lambda each: each[1].phase):
            places, spent = [at for at, _ in run], list[list[float]]()
            start = 2 * places[0] + 1
            rows.append(_host_row(f"before {phase}", None, self._between(end, start, timing)))
            for at in places:
                times, (part, args) = self._times(at, timing), self._calls[at]
                copies = copy_rows(part.sized, args) if isinstance(part, Compiled) else []
                rows += (replace(row, phase=phase) for row in copies)
                spent += (row.timing.samples for row in copies if row.timing)
                for row, samples in zip(untimed_rows(self._calls[at]), times):
                    roof = ceilings.roof_of(row.dispatch) if ceilings else None
                    rows.append(replace(row, timing=thinned(samples), roof=roof))
                spent += filter(None, times)
            whole = self._between(start, end := 2 * places[-1] + 2, timing)
            rows.append(_host_row(f"calling {phase}", phase, _less(whole, spent)))
        rows.append(_host_row(f"after {phase}", None, self._between(end, end + 1, timing)))
        return [row for row in rows if not (self._on_gpu and row.runs_in == "host")]

    def _between(self, first: int, last: int, timing: Timing) -> list[float]:
        """Return the time between two marks, for each timed step that had the usual parts."""
        usual = (marks for marks in self._marks if len(marks) == 2 * len(self._calls) + 2)
        return without_warm_up([marks[last] - marks[first] for marks in usual], timing)

    def _times(self, at: int, timing: Timing) -> list[list[float]]:
        part, args = self._calls[at]
        if not isinstance(part, Compiled):
            return [self._between(2 * at + 1, 2 * at + 2, timing)]
        if not (watched := self._watched[part.kernel]):
            return part.sized.clock.time_kernels(part.sized.placed(args), _SEPARATE_CALLS)
        turn = slice(self._kernels[:at].count(part.kernel), None, self._kernels.count(part.kernel))
        return [without_warm_up(samples[turn], timing) for samples in watched]


def _less(whole: list[float], parts: Sequence[list[float]]) -> list[float]:
    """Subtract the parts' times from `whole`: step by step if they pair up, or else by median."""
    paired = [each for each in parts if len(each) == len(whole)]
    others = sum(statistics.median(each) for each in parts if len(each) != len(whole))
    return [max(total - sum(inside) - others, 0) for total, *inside in zip(whole, *paired)]


def _host_row(name: str, phase: str | None, samples: list[float]) -> KernelResult:
    dispatch = Dispatch(f"host, {name}", "compute")
    return KernelResult(dispatch, thinned(samples), phase=phase, runs_in="host")
