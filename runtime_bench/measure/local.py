"""Runs a sweep's jobs on this machine."""

import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from stridewise.errors import StridewiseError
from stridewise.machine import usable_workers
from stridewise.runtime_bench.measure.jobs import Job, Outcome, Settings, failure, run_job
from stridewise.runtime_bench.measure.profiling import require_room_to_verify
from stridewise.runtime_bench.measure.worker import Worker, WorkerLostError

# Each turn waits for its slowest compile, and the first results wait for the whole turn.
_JOBS_FOR_A_WORKER_IN_A_TURN = 6


def run_locally(
    jobs: Sequence[Job], settings: Settings, announce: Callable[[str], None]
) -> Iterator[Outcome]:
    """In each turn all workers compile, and then one times while the others rest."""
    if len(jobs) == 1 and not jobs[0].signature:
        # A model's class may exist only in this process.
        announce(jobs[0].name)
        yield run_job(jobs[0], settings)
        return
    workers = [Worker(settings.timeout) for _ in range(max(1, usable_workers(len(jobs))))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def build(job: Job) -> float | WorkerLostError:
        worker = idle.get()
        try:
            return build_in(worker, job, settings)
        finally:
            idle.put(worker)

    pool, turn = ThreadPoolExecutor(len(workers)), _JOBS_FOR_A_WORKER_IN_A_TURN * len(workers)
    try:
        for first in range(0, len(jobs), turn):
            some = jobs[first : first + turn]
            for job, built in zip(some, list(pool.map(build, some))):
                announce(job.name)
                yield run_in(workers[0], job, settings, built)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()


def build_in(worker: Worker, job: Job, settings: Settings) -> float | WorkerLostError:
    """Fills the cache, and gives the seconds that it took."""
    try:
        return worker.call(_build, job, settings)
    except WorkerLostError as error:
        return error


def run_in(worker: Worker, job: Job, settings: Settings, built: float | WorkerLostError) -> Outcome:
    try:
        if isinstance(built, WorkerLostError):
            raise built
        case, code = worker.call(run_job, job, settings)
    except WorkerLostError as error:
        return failure(job, settings, str(error), reproduce=True), None
    return replace(case, compile_seconds=case.compile_seconds and built), code


def _build(job: Job, settings: Settings) -> float:
    started = time.perf_counter()
    # Running the job meets the same error, and records it.
    with suppress(StridewiseError):
        if job.signature:
            require_room_to_verify(job.signature)
        job.build(settings.options)
    return time.perf_counter() - started
