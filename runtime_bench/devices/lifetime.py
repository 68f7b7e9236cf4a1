"""Keeps open sessions safe when the process forks or exits."""

import atexit
import ctypes
import os
import weakref
from typing import Any

from stridewise.runtime_bench.devices import drivers

_EXIT_WAIT_SECONDS, _FORK_WAIT_SECONDS = 10, 2

open_sessions: weakref.WeakSet[Any] = weakref.WeakSet()
_held_for_fork: list[Any] = []


@atexit.register
def _close_everything() -> None:
    """Close all sessions and drivers, since nanobind reports every object left alive at exit."""
    for session in list(open_sessions):
        # The lock is kept, so that a daemon thread waits instead of calling into freed memory.
        if session.lock.acquire(timeout=_EXIT_WAIT_SECONDS):
            session.close()
    drivers.registry.clear()


def _finish_calls() -> None:
    sessions = list(open_sessions)
    _held_for_fork[:] = [s for s in sessions if s.lock.acquire(timeout=_FORK_WAIT_SECONDS)]


def _resume_calls() -> None:
    while _held_for_fork:
        _held_for_fork.pop().lock.release()


def _abandon_threads() -> None:
    """In a forked child, leak whatever needs the parent's threads: using or freeing it hangs."""
    registry = drivers.registry
    registry.lost |= registry.drivers.keys() - {drivers.THREADLESS}
    # Even a threadless device waits for a helper thread when it is freed.
    for held in (*registry.devices.values(), *registry.drivers.values()):
        keep_for_ever(held)
    idle = set(_held_for_fork)
    _resume_calls()
    for session in list(open_sessions):
        if session not in idle or drivers.driver_of(session.uri) in registry.lost:
            keep_for_ever(session)
            open_sessions.discard(session)
            session.abandon()


def keep_for_ever(held: object) -> None:
    """Leak a reference to an object, so that it is never freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))


os.register_at_fork(
    before=_finish_calls, after_in_parent=_resume_calls, after_in_child=_abandon_threads
)
