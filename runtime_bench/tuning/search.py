"""Searches for the fastest schedule of one problem.

Each candidate is timed briefly against the best so far, and dropped if it is clearly slower.
Otherwise it is verified and timed for longer. When time runs out, the best few are timed together,
and the fastest of them against the default. It wins only with a clear lead in most rounds. Times
are compared as ratios within a round, so that the machine's drift cancels.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from stridewise.core.artifact import Artifact
from stridewise.errors import StridewiseError
from stridewise.formats.tunings import Rejection, Tuning
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.runtime_bench.profiles.results import Timing
from stridewise.runtime_bench.tuning import bench
from stridewise.runtime_bench.tuning.supply import Built, Supply
from stridewise.runtime_bench.tuning.tasks import Task
from stridewise.workers import Pool, WorkerLostError

_SHORT, _LONG, _FINAL = Effort(0.01, rounds=2), Effort(0.08, rounds=8), Effort(0.3, rounds=20)
# A candidate that takes this many times the best one's time in a short run is dropped.
_TOO_SLOW = 1.2
_FINALISTS = 3
# A winner has to take less than this much of the default's time, and win this share of rounds.
_CLEAR_LEAD, _ROUNDS_WON = 0.98, 0.7
_FINALS_SECONDS = 2.5
# A candidate has hung once it takes this many times the default's verification, and this long.
_HUNG, _HUNG_SECONDS = 20, 30


@dataclass
class _Candidate:
    schedule: str
    artifact: Artifact
    # Its time as a fraction of the default's.
    time: float


class Search:
    """One problem's search. All workers compile, and then one times while the others are idle."""

    def __init__(self, task: Task, supply: Supply, pool: Pool, device: str | None) -> None:
        self._task, self._supply, self._pool = task, supply, pool
        self._place = task, device, torch.get_num_threads()
        self._timer = pool.workers[0]
        self._candidates: list[_Candidate] = []
        self._rejected: list[Rejection] = []
        self._tried: set[str] = set()

    def run(
        self,
        deadline: float,
        device_name: str,
        known_faults: Sequence[Rejection] = (),
        report: Callable[[int, float], None] = lambda tried, speed_up: None,
    ) -> Tuning:
        """Search until `deadline`, a `time.monotonic` value, and return the winner's tuning.

        Raises if the default schedule itself fails.
        """
        started, timeout = time.monotonic(), self._timer.seconds
        self._rejected += known_faults
        skipped = {rejection.schedule for rejection in known_faults} - {self._supply.default}
        batch_seconds = 0.0
        while not self._tried or time.monotonic() + batch_seconds < deadline - _FINALS_SECONDS:
            begun = time.monotonic()
            progress = (begun - started) / max(deadline - started, 1e-3) if self._tried else 0
            if not (batch := self._next(skipped, progress)):
                break
            for schedule, built in zip(batch, self._supply.build(batch)):
                self._tried.add(schedule)
                if self._candidates:
                    self._timer.seconds = self._hung_seconds
                    self._try(schedule, built)
                    self._timer.seconds = timeout
                else:
                    self._add_default(schedule, built)
            batch_seconds = (time.monotonic() - begun) * 0.7
            report(len(self._tried), 1 / self._best.time)
        winner, median_us, default_us = self._finals()
        facts = winner.schedule, median_us, default_us, len(self._tried), tuple(self._rejected)
        return Tuning(self._task.key, device_name, time.time(), self._task.label, *facts)

    @property
    def _best(self) -> _Candidate:
        return min(self._candidates, key=lambda each: each.time)

    def _next(self, skipped: set[str], progress: float) -> list[str]:
        supply, seen = self._supply, self._tried | skipped
        best = self._best.schedule if self._candidates else supply.default
        chosen: dict[str, None] = {}
        for schedule in itertools.chain([supply.default], supply.offer(best, seen, progress)):
            if schedule not in seen:
                chosen[schedule] = None
            if len(chosen) == 2 * len(self._pool.workers):
                break
        return list(chosen)

    def _add_default(self, schedule: str, built: Built) -> None:
        if isinstance(built, StridewiseError):
            raise built
        started = time.monotonic()
        if fault := self._timer.call(bench.fault_of, self._place, built):
            raise StridewiseError(f"the default schedule fails: {fault}")
        self._hung_seconds = max(_HUNG * (time.monotonic() - started), _HUNG_SECONDS)
        self._candidates.append(_Candidate(schedule, built, 1))

    def _try(self, schedule: str, built: Built) -> None:
        if isinstance(built, StridewiseError):
            self._reject(schedule, str(built))
            return
        best = self._best
        try:
            if min(self._ratios_to(built, best, _SHORT)) > _TOO_SLOW:
                return
            if fault := self._timer.call(bench.fault_of, self._place, built):
                self._reject(schedule, fault)
                return
            ratio = statistics.median(self._ratios_to(built, best, _LONG))
        except WorkerLostError as error:
            self._reject(schedule, str(error))
            return
        self._candidates.append(_Candidate(schedule, built, best.time * ratio))

    def _reject(self, schedule: str, reason: str) -> None:
        self._rejected.append(Rejection(schedule, reason))

    def _finals(self) -> tuple[_Candidate, float, float]:
        """Return the winner, its microseconds and the default's.

        The last comparison is a fresh one, since whichever measured fastest has also been lucky.
        """
        default, *others = self._candidates
        finalists = sorted(others, key=lambda each: each.time)[:_FINALISTS]
        if len(finalists) > 1:
            timings = self._race([each.artifact for each in finalists], _FINAL)
            times = [statistics.median(_round_ratios(timing, timings[0])) for timing in timings]
            finalists = [finalists[times.index(min(times))]]
        usual, *ours = self._race([each.artifact for each in (default, *finalists)], _FINAL)
        if finalists:
            ratios = _round_ratios(ours[0], usual)
            won = sum(ratio < 1 for ratio in ratios) / len(ratios)
            if (ratio := statistics.median(ratios)) < _CLEAR_LEAD and won >= _ROUNDS_WON:
                return finalists[0], ratio * usual.median_us, usual.median_us
        return default, usual.median_us, usual.median_us

    def _ratios_to(self, artifact: Artifact, other: _Candidate, effort: Effort) -> list[float]:
        return _round_ratios(*self._race([artifact, other.artifact], effort))

    def _race(self, artifacts: Sequence[Artifact], effort: Effort) -> list[Timing]:
        return self._timer.call(bench.race, self._place, artifacts, effort)


def _round_ratios(ours: Timing, theirs: Timing) -> list[float]:
    """Return the ratio of two timings in each round, within which the machine's drift cancels."""
    return [statistics.median(a) / statistics.median(b) for a, b in zip(ours.rounds, theirs.rounds)]
