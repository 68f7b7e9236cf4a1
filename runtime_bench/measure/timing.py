"""Times several ways of doing one thing, fairly, on a machine whose speed drifts."""

import ctypes
import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from stridewise.runtime_bench.profiles.results import Timing

Call = Callable[[], object]

_MOST_CALLS_IN_A_ROUND = 50
# Longer than OpenMP's workers spin after a call.
_SPIN_SECONDS = 0.03
# mallopt's parameters.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Effort:
    """`seconds` is for each way of calling. A slow one gets fewer rounds, but at least three."""

    seconds: float = 0.3
    rounds: int = 10

    def __str__(self) -> str:
        return (
            f"wall clock for each call; up to {self.rounds} rounds that alternate between the ways "
            f"of calling, about {self.seconds:g} s for each way; warm-up left out of every round"
        )


def time_in_rounds(calls: Mapping[str, Call], effort: Effort, pause: bool) -> dict[str, Timing]:
    """`pause` lets one way's threads fall asleep before another's start, where the pools differ."""
    rounds: dict[str, list[tuple[float, ...]]] = {way: [] for way in calls}
    spent = dict.fromkeys(calls, 0.0)
    with _without_collections():
        for number in range(effort.rounds):
            for way, call in calls.items():
                if number >= 3 and spent[way] > 3 * effort.seconds:
                    continue
                if pause:
                    time.sleep(_SPIN_SECONDS)
                samples = _round(call, effort.seconds / effort.rounds, first=number == 0)
                spent[way] += sum(samples) / 1e6
                rounds[way].append(samples)
    return {way: Timing(tuple(samples)) for way, samples in rounds.items()}


def _round(call: Call, seconds: float, first: bool) -> tuple[float, ...]:
    for _ in range(2 if first else 1):
        call()
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _MOST_CALLS_IN_A_ROUND:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        samples.append((end - start) * 1e6)
        if end > deadline:
            break
    return tuple(samples)


@contextmanager
def _without_collections() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def keep_freed_memory() -> bool:
    """Stop glibc from returning memory, or page faults on fresh outputs dominate some times.

    It changes the whole process, so only programs of our own call it. False on another libc.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    return bool(mallopt and mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))
