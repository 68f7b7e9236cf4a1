"""The host's processor, cores and memory, and this process's memory management settings."""

import ctypes
import functools
import gc
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stridewise.errors import TooLargeError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# A worker takes seconds to import torch, and with its compiler about this much memory.
_LEAST_TASKS_FOR_A_WORKER = 3
_WORKER_BYTES = 2**30
# These are parameter numbers of glibc's `mallopt`.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def cpu_name() -> str:
    """Return the model name of the host's processor, or else its architecture."""
    try:
        named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        named = None
    return named[1] if named else platform.processor() or platform.machine()


@functools.cache
def host_memory_bytes() -> int:
    """Return the size of physical memory, or the container's limit where that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):
        return physical


def require_memory(nbytes: int, purpose: str) -> None:
    """Raise if `nbytes` exceeds the host's memory, before the system kills the process for it."""
    available = host_memory_bytes()
    if nbytes > available:
        raise TooLargeError(
            f"{purpose} would take {nbytes / 2**30:,.1f} GiB, "
            f"but this machine has {available / 2**30:,.1f} GiB of memory"
        )


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_workers(tasks: int) -> int:
    """Return how many worker processes are worth starting for so many compiles. It may be 0."""
    fit_in_memory = host_memory_bytes() // _WORKER_BYTES
    return min(usable_cores(), tasks // _LEAST_TASKS_FOR_A_WORKER, fit_in_memory)


def collect_seldom() -> None:
    """Make Python's garbage collector run less often.

    At Python's own rate, collections take a sixth of the time of importing torch and IREE.
    """
    gc.set_threshold(50_000)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the garbage collector off during the block.

    A compile makes many objects and little garbage, while a collection walks all of torch.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def keep_freed_memory() -> bool:
    """Stop glibc from returning memory to the system, and return whether that worked.

    Otherwise page faults on fresh outputs dominate some timings. It changes the whole process, so
    only programs of our own call it. It does nothing on another libc.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    return bool(mallopt and mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))
