"""Runs the check's cases in child processes, until the budget is spent."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from stridewise.core.targets import Target
from stridewise.machine import usable_workers
from stridewise.runtime_bench.check.case import CheckCase
from stridewise.runtime_bench.devices.registry import device_for
from stridewise.runtime_bench.measure.jobs import Outcome, Settings
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.workers import Pool, WorkerLostError

# Each turn waits for its slowest compile, and the first results wait for the whole turn.
_CASES_FOR_A_WORKER_IN_A_TURN = 3
# Hundreds of cases share the budget.
EFFORT = Effort(seconds=0.1, rounds=5)


def run_cases(
    cases: Sequence[CheckCase], target: Target, settings: Settings, budget: float
) -> Iterator[tuple[CheckCase, Outcome]]:
    """Yield the outcome of each case that starts within `budget` seconds. The first always does.

    In each turn all cores compile. Then one process times the cases while the others rest, unless
    the device has no clock to disturb.
    """
    deadline = time.time() + budget
    waiting = [(case, deadline if at else float("inf")) for at, case in enumerate(cases)]
    with ExitStack() as stack:
        pool = runners = stack.enter_context(Pool(usable_workers(len(cases)), settings.timeout))
        if len(pool.workers) > 1 and not device_for(target, settings.device).simulated:
            runners = stack.enter_context(Pool(1, settings.timeout))
        count = _CASES_FOR_A_WORKER_IN_A_TURN * len(pool.workers)
        while waiting and time.time() < waiting[0][1]:
            turn, waiting, ready = waiting[:count], waiting[count:], []
            compiled = list(pool.map(partial(_in_time, CheckCase.compile, target, settings), turn))
            for entry, seconds in zip(turn, compiled):
                if isinstance(seconds, WorkerLostError):
                    yield entry[0], _failed(entry[0], seconds)
                elif seconds is not None:
                    ready.append((entry, seconds))
            run = partial(_in_time, CheckCase.run, target, settings)
            outcomes = runners.map(run, [entry for entry, _ in ready], spoils=_may_have_faulted)
            for ((case, _), seconds), outcome in zip(ready, outcomes):
                if isinstance(outcome, WorkerLostError):
                    yield case, _failed(case, outcome)
                elif outcome:
                    result, code = outcome
                    spent = max(seconds, result.compile_seconds or 0)
                    yield case, (replace(result, compile_seconds=spent), code)


def _in_time(
    action: Callable[..., Any], target: Target, settings: Settings, entry: tuple[CheckCase, float]
) -> Any:
    case, deadline = entry
    return action(case, target, settings) if time.time() < deadline else None


def _may_have_faulted(outcome: Outcome | WorkerLostError | None) -> bool:
    """Return whether to replace the worker: after a GPU fault, all its later calls would fail."""
    if isinstance(outcome, tuple):
        return outcome[0].reason is not None
    return outcome is not None


def _failed(case: CheckCase, error: WorkerLostError) -> Outcome:
    return replace(case.described, status="failed", reason=str(error)), None
