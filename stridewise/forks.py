"""Keeps stridewise usable after a fork.

A forked child has its parent's locks and thread pools, but none of the threads behind them.
"""

import os
import sys
from typing import Any, TypeVar

Lock = TypeVar("Lock")

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    """Return whether this process was forked from one that had imported stridewise."""
    return _forked


def keep_to_one_thread_if_forked() -> None:
    """Limit torch to one thread if this process is a forked child.

    libgomp would wait for the parent's threads for ever, in torch's ops and in our kernels.
    """
    if _forked and (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def released_by_fork(lock: Lock) -> Lock:
    """Return `lock`, set up to start unlocked in every forked child.

    It is for a module-level lock, which another thread may hold at the moment of the fork.
    """
    renewable: Any = lock
    os.register_at_fork(after_in_child=renewable._at_fork_reinit)
    return lock
