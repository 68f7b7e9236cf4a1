"""Hands work to a Dask cluster, and shares each of its machines among the workers there."""

import fcntl
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from stridewise.errors import DeviceError, StridewiseError, UnsupportedError
from stridewise.workers import Worker, WorkerLostError

T = TypeVar("T")
U = TypeVar("U")

_CONNECT_SECONDS = 30
_MOST_IN_FLIGHT = 1000
# Dask sets these to 1, which would time every kernel on one core.
_SET_BY_DASK = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")

_here = threading.local()


def map_on_cluster(
    address: str, function: Callable[[T], U], items: Iterable[T], complain: Callable[[str], None]
) -> Iterator[tuple[T, U | WorkerLostError]]:
    """Apply `function` to `items` on a cluster, and yield each with its result as it finishes.

    Dask runs a lost worker's items again.
    """
    try:
        import distributed
    except ImportError:
        raise UnsupportedError("--cluster needs Dask: install stridewise[cluster]") from None
    try:
        client: Any = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    waiting, running = iter(items), dict[Any, T]()
    finished: Any = distributed.as_completed(loop=client.loop)

    def submit(count: int) -> None:
        for item in itertools.islice(waiting, count):
            running[future := client.submit(function, item, pure=False)] = item
            finished.add(future)

    with client:
        submit(_MOST_IN_FLIGHT)
        if not client.nthreads():
            complain(f"waiting for a worker to join {address}")
        for future in finished:
            try:
                result = future.result()
            except distributed.KilledWorker:
                result = WorkerLostError("several workers died on it")
            except WorkerLostError as error:
                result = error
            except StridewiseError:
                raise
            except Exception as error:  # Dask has no one class for a lost scheduler.
                raise DeviceError(f"the cluster failed: {error!r}") from None
            yield running.pop(future), result
            submit(1)


def own_worker(seconds: float | None) -> Worker:
    """Return the child process that does the work for this thread of a Dask worker."""
    if not hasattr(_here, "worker"):
        _here.worker = Worker(seconds, _SET_BY_DASK)
    worker: Worker = _here.worker
    worker.seconds = seconds
    return worker


def compiling_together() -> AbstractContextManager[None]:
    """Take the machine's lock shared, so that compiles overlap each other but no timing."""
    return _turn(fcntl.LOCK_SH)


def timing_alone() -> AbstractContextManager[None]:
    """Take the machine's lock exclusively, so that no other worker disturbs a timing."""
    return _turn(fcntl.LOCK_EX)


@contextmanager
def _turn(kind: int) -> Iterator[None]:
    """Hold a file lock on this machine. The lock of a killed worker is released with it."""
    path = Path(tempfile.gettempdir(), f"stridewise-{os.getuid()}.lock")
    descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)
