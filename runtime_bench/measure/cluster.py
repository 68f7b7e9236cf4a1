"""Runs a sweep's jobs on the workers of a Dask cluster."""

import fcntl
import itertools
import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stridewise.errors import DeviceError, StridewiseError, UnsupportedError
from stridewise.passes.artifact import Artifact, Options
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.measure.jobs import Job, Outcome, Settings, failure
from stridewise.runtime_bench.measure.local import Built, build, run_in
from stridewise.runtime_bench.runtime.opening import default_target, device_name, present_gpu
from stridewise.workers import Worker, WorkerLostError

_CONNECT_SECONDS = 30
_MOST_IN_FLIGHT = 1000
# Dask sets these to 1, which would time every kernel on one core.
_SET_BY_DASK = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")

_here = threading.local()


def run_on_cluster(
    address: str,
    target: str | None,
    jobs: Sequence[Job],
    settings: Settings,
    announce: Callable[[str], None],
) -> Iterator[Outcome]:
    """Each worker resolves `target` for its own machine. Dask runs a lost worker's jobs again."""
    try:
        import distributed
    except ImportError:
        raise UnsupportedError("--cluster needs Dask: install stridewise[cluster]") from None
    try:
        client: Any = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    name, waiting = target or default_target(settings.device), iter(jobs)
    running: dict[Any, Job] = {}
    finished: Any = distributed.as_completed(loop=client.loop)

    def submit(count: int) -> None:
        for job in itertools.islice(waiting, count):
            if not job.signature:
                raise UnsupportedError("a cluster runs signatures, and not whole models")
            remote = replace(job, build=partial(_compile, job.signature, name))
            running[future := client.submit(_run, remote, settings, name, pure=False)] = job
            finished.add(future)

    with client:
        submit(_MOST_IN_FLIGHT)
        if not client.nthreads():
            settings.complain(f"waiting for a worker to join {address}")
        for future in finished:
            job = running.pop(future)
            announce(job.name)
            try:
                outcome: Outcome = future.result()
            except distributed.KilledWorker:
                outcome = failure(job, settings, "several workers died on it", reproduce=True), None
            except StridewiseError:
                raise
            except Exception as error:  # Dask has no one class for a lost scheduler.
                raise DeviceError(f"the cluster failed: {error!r}") from None
            yield outcome
            submit(1)


def _run(job: Job, settings: Settings, target: str) -> Outcome:
    """On a thread of a Dask worker, which keeps a process of ours to do the work."""
    if getattr(_here, "timeout", None) != settings.timeout:
        if hasattr(_here, "worker"):
            _here.worker.stop()
        _here.worker, _here.timeout = Worker(settings.timeout, _SET_BY_DASK), settings.timeout
    with _turn(fcntl.LOCK_SH):
        try:
            device = _here.worker.call(_describe, target, settings.device)
        except WorkerLostError as error:
            raise DeviceError(f"{socket.gethostname()} cannot run {target}: {error}") from None
        built: Built | WorkerLostError
        try:
            built = _here.worker.call(build, settings, job)
        except WorkerLostError as error:
            built = error
    with _turn(fcntl.LOCK_EX):
        case, code = run_in(_here.worker, job, settings, built)
    return replace(case, device=f"{device} on {socket.gethostname()}"), code


@contextmanager
def _turn(kind: int) -> Iterator[None]:
    """A machine's workers compile together and time alone. A killed one's lock ends with it."""
    path = Path(tempfile.gettempdir(), f"stridewise-{os.getuid()}.lock")
    descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _describe(target: str, device: str | None) -> str:
    from stridewise.passes.compiler.targets import resolve_target

    return device_name(resolve_target(target, present_gpu(target, device)), device)


def _compile(signature: Signature, target: str, options: Options) -> Artifact:
    from stridewise.passes.compiler.sources import compile_source
    from stridewise.passes.compiler.targets import resolve_target

    return compile_source(signature, resolve_target(target, present_gpu(target, None)), options)
