"""Runs a sweep's jobs on this machine."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from stridewise.core.artifact import Artifact
from stridewise.errors import StridewiseError
from stridewise.machine import usable_workers
from stridewise.progress import doing
from stridewise.runtime_bench.measure.jobs import Job, Outcome, Settings, failure
from stridewise.runtime_bench.measure.profiling import require_room_to_verify
from stridewise.runtime_bench.measure.running import run_job
from stridewise.workers import Pool, Worker, WorkerLostError

# Each turn waits for its slowest compile, and the first results wait for the whole turn.
_JOBS_FOR_A_WORKER_IN_A_TURN = 6
_JOBS_IN_A_BURST, _BURST_SECONDS = 200, 0.5


class Built(NamedTuple):
    """A compile's artifact or error, and the seconds that it took."""

    result: Artifact | StridewiseError
    seconds: float


def run_locally(
    jobs: Sequence[Job], settings: Settings, announce: Callable[[str], None]
) -> Iterator[Outcome]:
    """Run the jobs on this machine, and yield each outcome in order.

    Jobs go in turns: all workers compile, and then one times while the others rest.
    """
    if any(job.command for job in jobs) or (len(jobs) == 1 and not jobs[0].signature):
        # A model's class may exist only in this process.
        for job in jobs:
            announce(job.name)
            yield run_job(job, settings)
        return
    with Pool(usable_workers(len(jobs)), settings.timeout) as pool:
        for shares_binary, alike in itertools.groupby(jobs, lambda job: job.shares_binary):
            turns = _in_bursts if shares_binary else _compiling_first
            yield from turns(pool, deque(alike), settings, announce)


def _compiling_first(
    pool: Pool, jobs: deque[Job], settings: Settings, announce: Callable[[str], None]
) -> Iterator[Outcome]:
    while jobs:
        turn = min(len(jobs), _JOBS_FOR_A_WORKER_IN_A_TURN * len(pool.workers))
        some = [jobs.popleft() for _ in range(turn)]
        doing(f"Compiling {some[0].name if turn == 1 else f'{turn} cases'}")
        for job, built in zip(some, list(pool.map(partial(build, settings), some))):
            announce(job.name)
            yield run_in(pool.workers[0], job, settings, built)


def _in_bursts(
    pool: Pool, jobs: deque[Job], settings: Settings, announce: Callable[[str], None]
) -> Iterator[Outcome]:
    """Run jobs that share a binary, many in each call to the worker.

    Handing over after each case of a few milliseconds would unsettle the threads being timed.
    """
    worker = pool.workers[0]
    while some := list(itertools.islice(jobs, _JOBS_IN_A_BURST)):
        outcomes: Iterable[Outcome]
        try:
            outcomes = worker.call(_run_burst, some, settings)
        except WorkerLostError:
            # Run them one at a time, to find the case that lost the worker.
            outcomes = (run_in(worker, job, settings, None) for job in some)
        for outcome in outcomes:
            announce(jobs.popleft().name)
            yield outcome


def _run_burst(jobs: Sequence[Job], settings: Settings) -> list[Outcome]:
    deadline, outcomes = time.perf_counter() + _BURST_SECONDS, []
    for job in jobs:
        outcomes.append(run_job(job, settings))
        if time.perf_counter() > deadline:
            break
    return outcomes


def build(settings: Settings, job: Job) -> Built:
    """Compile a job and time the compile. A `StridewiseError` is returned, not raised."""
    started = time.perf_counter()
    try:
        if job.signature:
            require_room_to_verify(job.signature)
        return Built(job.built(settings.options), time.perf_counter() - started)
    except StridewiseError as error:
        return Built(error, 0)


def run_in(
    worker: Worker, job: Job, settings: Settings, built: Built | WorkerLostError | None
) -> Outcome:
    """Run a job in `worker`, with its artifact if it is `built`. A lost worker fails the case."""
    try:
        if isinstance(built, WorkerLostError):
            raise built
        if built is None:
            return worker.call(run_job, job, settings)
        if isinstance(built.result, StridewiseError):
            return failure(job, settings, str(built.result)), None
        case, code = worker.call(run_job, job, settings, built.result)
    except WorkerLostError as error:
        return failure(job, settings, str(error), reproduce=True), None
    return replace(case, compile_seconds=built.seconds), code
