"""Runs CPU kernels on torch's OpenMP threads.

This is the runtime half. The launcher in `passes/targets/cpu/thread_pool.py` is linked into every
binary, and reads the record that is filled in here.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int32, c_int64, c_void_p

from stridewise.core.artifact import POOL_MARKER
from stridewise.forks import is_forked
from stridewise.runtime_bench.devices.host_memory import HostMemory

_PAGE_BYTES = 4096
_CLOCK = ctypes.CFUNCTYPE(c_int32, c_int32, c_void_p)


class _Record(ctypes.Structure):
    _fields_ = (
        ("parallel", c_void_p),
        ("thread_number", c_void_p),
        ("get_environment", c_void_p),
        ("set_environment", c_void_p),
        ("clock", c_void_p),
        ("clock_id", c_int64),
        ("default_environment", c_void_p),
        ("threads", c_int64),
        ("scratch", c_void_p),
        ("scratch_stride", c_int64),
        ("slots", c_int64),
        ("slot_locks", c_void_p),
        ("trace", c_void_p),
        ("trace_capacity", c_int64),
        ("trace_length", c_int64),
        ("next_entry", c_void_p),
    )


class _Event(ctypes.Structure):
    _fields_ = (
        ("kernel", c_int64),
        ("done", c_int64),
        ("total", c_int64),
        ("start", c_int64 * 2),
        ("end", c_int64 * 2),
    )


class _Scratch(threading.local):
    """One calling thread's scratch memory. All kernels share it, so it stays in the cache."""

    slots = stride = address = 0

    def grow(self, slots: int, nbytes: int) -> None:
        self.slots = max(self.slots, slots)
        self.stride = max(self.stride, -(-nbytes // _PAGE_BYTES) * _PAGE_BYTES)
        # Zeroed, because unused lanes are computed too, and stray denormals would slow them.
        self.memory = HostMemory.zeros(self.slots * self.stride + 1)
        self.address = self.memory.data_ptr()


_scratch = _Scratch()


@functools.cache
def _symbol(name: str) -> int | None:
    # Looking through torch's own library finds the OpenMP runtime that it was linked with.
    torch = sys.modules.get("torch")
    for library in (torch._C.__file__ if torch else "libgomp.so.1", None):
        with suppress(OSError, AttributeError):
            return ctypes.cast(getattr(ctypes.CDLL(library), name), c_void_p).value
    return None


def _thread_count() -> Callable[[], int]:
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads  # type: ignore[no-any-return]
    most = ctypes.CFUNCTYPE(c_int32)(_symbol("omp_get_max_threads") or 0)
    return lambda: 1 if is_forked() else most()


def has_openmp() -> bool:
    """Return whether an OpenMP runtime can be found in this process."""
    return _symbol("GOMP_parallel") is not None


class ThreadPool:
    """Tells one loaded binary which threads and which scratch memory to use.

    `mode` is "openmp", "serial", or "iree" when IREE's own workers share out the workgroups.
    """

    def __init__(self, mode: str, scratch_bytes: int) -> None:
        self.mode, self._scratch_bytes = mode, scratch_bytes
        self._threads = _thread_count()
        self._environment = ctypes.create_string_buffer(128)
        ctypes.CFUNCTYPE(c_int32, c_void_p)(_symbol("fegetenv") or 0)(self._environment)
        self._locks = (c_int32 * (os.cpu_count() or 1))()
        self._record = _Record(
            parallel=_symbol("GOMP_parallel"),
            thread_number=_symbol("omp_get_thread_num"),
            get_environment=_symbol("fegetenv"),
            set_environment=_symbol("fesetenv"),
            clock=_symbol("clock_gettime"),
            clock_id=time.CLOCK_MONOTONIC,
            default_environment=ctypes.addressof(self._environment),
            slots=len(self._locks),
            slot_locks=ctypes.addressof(self._locks),
        )

    def link(self, binary: bytes) -> bytes:
        """Return `binary` with this pool's address patched in. It must not outlive the pool."""
        address = bytes(c_void_p(ctypes.addressof(self._record)))
        return binary.replace(POOL_MARKER, address.ljust(len(POOL_MARKER), b"\0"))

    def prepare(self) -> None:
        """Set the thread count and the scratch memory.

        Call it on the thread that runs the binary.
        """
        record, scratch = self._record, _scratch
        if self.mode == "iree":
            slots = record.slots
        else:
            slots = record.threads = self._threads() if self.mode == "openmp" else 1
        if slots > scratch.slots or self._scratch_bytes > scratch.stride:
            scratch.grow(slots, self._scratch_bytes)
        record.scratch, record.scratch_stride = scratch.address, scratch.stride

    def entry_points(self, call: Callable[[], object], workgroups: int) -> list[int]:
        """Return the kernel address of each workgroup of `call`, which runs `workgroups` in all."""
        noted = (c_void_p * workgroups)()
        self._record.next_entry = ctypes.addressof(noted)
        try:
            call()
        finally:
            self._record.next_entry = None
        return list(noted)

    @contextmanager
    def signalling(self, launches: int, signal: Callable[[], object]) -> Iterator[None]:
        """Call `signal` as each launch starts and ends, in place of reading the clock."""
        record = self._record
        if record.trace or self.mode == "iree":
            yield
            return
        callback = _CLOCK(lambda *_: bool(signal()))
        events, clock = (_Event * launches)(), record.clock
        record.trace_length, record.trace_capacity = 0, launches
        record.clock, record.trace = ctypes.cast(callback, c_void_p), ctypes.addressof(events)
        try:
            yield
        finally:
            record.clock, record.trace = clock, None

    @contextmanager
    def tracing(self, capacity: int) -> Iterator[list[tuple[int, float, float]]]:
        """Yield a list that on exit has each launch's kernel number, start and length in us."""
        record, events = self._record, (_Event * capacity)()
        launches: list[tuple[int, float, float]] = []
        record.trace_length, record.trace_capacity = 0, len(events)
        record.trace = ctypes.addressof(events)
        try:
            yield launches
        finally:
            record.trace = None
        # Under IREE's workers a launch leaves an event for each workgroup.
        unfinished: dict[int, tuple[int, int, int]] = {}
        for event in events[: record.trace_length]:
            start, end = (stamp[0] * 10**9 + stamp[1] for stamp in (event.start, event.end))
            done, first, last = unfinished.pop(event.kernel, (0, start, end))
            done, first, last = done + event.done, min(first, start), max(last, end)
            if done < event.total:
                unfinished[event.kernel] = done, first, last
            else:
                launches.append((event.kernel, first / 1000, (last - first) / 1000))
