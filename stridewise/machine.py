"""What this machine is and has room for, and how this process holds its memory."""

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
# mallopt's parameters.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def cpu_name() -> str:
    try:
        named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        named = None
    return named[1] if named else platform.processor() or platform.machine()


@functools.cache
def host_memory_bytes() -> int:
    """Physical memory, or the container's limit where that is lower."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):
        return physical


def require_memory(nbytes: int, purpose: str) -> None:
    """Refuse up front what the system would answer by killing the process."""
    available = host_memory_bytes()
    if nbytes > available:
        raise TooLargeError(
            f"{purpose} would take {nbytes / 2**30:,.1f} GiB, "
            f"but this machine has {available / 2**30:,.1f} GiB of memory"
        )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_workers(tasks: int) -> int:
    """How many processes it pays to compile in, which may be none."""
    return min(
        usable_cores(), tasks // _LEAST_TASKS_FOR_A_WORKER, host_memory_bytes() // _WORKER_BYTES
    )


def collect_seldom() -> None:
    """At Python's own rate, collections take a sixth of the time of importing torch and IREE."""
    gc.set_threshold(50_000)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compile makes many objects and little garbage, while a collection walks all of torch."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def keep_freed_memory() -> bool:
    """Stop glibc from returning memory, or page faults on fresh outputs dominate some times.

    It changes the whole process, so only programs of our own call it. False on another libc.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    return bool(mallopt and mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))
