"""Times several ways of doing one thing, fairly, on a machine whose speed drifts."""

import gc
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.profiles.results import Timing

_MOST_CALLS_IN_A_ROUND = 50
_FEWEST_ROUNDS = 3
_SWEEP_SECONDS = 30
# Longer than OpenMP's workers spin after a call.
_SPIN_SECONDS = 0.03


@dataclass(frozen=True)
class Effort:
    """How long to time for: `seconds` for each way of calling, over so many `rounds`.

    A slow way gets fewer rounds, but at least three.
    """

    seconds: float = 0.3
    rounds: int = 10

    @classmethod
    def shared_by(cls, cases: int) -> "Effort | None":
        """Return a reduced effort that keeps a sweep of many cases short, or None if not needed."""
        seconds = _SWEEP_SECONDS / max(cases, 1)
        if seconds >= cls.seconds:
            return None
        return cls(seconds, cls.rounds if seconds > cls.seconds / 10 else _FEWEST_ROUNDS)

    @property
    def most_calls(self) -> int:
        """The most calls that `time_in_rounds` makes of one way, warm-up included."""
        return 1 + self.rounds * (1 + _MOST_CALLS_IN_A_ROUND)

    def __str__(self) -> str:
        return (
            f"wall clock for each call; up to {self.rounds} rounds that alternate between the ways "
            f"of calling, about {self.seconds:g} s for each way; warm-up left out of every round"
        )


def time_in_rounds(
    calls: Mapping[str, Call], effort: Effort, pause: bool, before: Call | None = None
) -> dict[str, Timing]:
    """Time each of `calls` in alternating rounds, so that drift affects them all alike.

    `pause` lets one way's threads fall asleep before another's start, where the thread pools
    differ. `before` runs ahead of each sample, untimed.
    """
    rounds: dict[str, list[tuple[float, ...]]] = {way: [] for way in calls}
    spent = dict.fromkeys(calls, 0.0)
    with _without_collections():
        for number in range(effort.rounds):
            for way, call in calls.items():
                if number >= _FEWEST_ROUNDS and spent[way] > 3 * effort.seconds:
                    continue
                if pause:
                    time.sleep(_SPIN_SECONDS)
                samples = _round(call, effort.seconds / effort.rounds, number == 0, before)
                spent[way] += sum(samples) / 1e6
                rounds[way].append(samples)
    return {way: Timing(tuple(samples)) for way, samples in rounds.items()}


def without_warm_up(launches: Sequence[float], timing: Timing) -> list[float]:
    """Drop the warm-up calls from `launches`, which has a time for every call behind `timing`."""
    kept: list[float] = []
    start = 1
    for samples in timing.rounds:
        kept += launches[start + 1 : start + 1 + len(samples)]
        start += 1 + len(samples)
    return kept


def _round(call: Call, seconds: float, first: bool, before: Call | None) -> tuple[float, ...]:
    for _ in range(2 if first else 1):
        call()
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _MOST_CALLS_IN_A_ROUND:
        if before:
            before()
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
