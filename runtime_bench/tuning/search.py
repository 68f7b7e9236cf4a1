"""The search for one problem's schedule."""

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

_GLANCE, _HEAT, _FINAL = Effort(0.01, rounds=2), Effort(0.08, rounds=8), Effort(0.3, rounds=20)
# A candidate that takes this many times the best one's time at a glance is dropped.
_TOO_SLOW = 1.2
_FINALISTS = 3
# A winner has to take less than this much of the default's time, and win this share of rounds.
_CLEAR_LEAD, _ROUNDS_WON = 0.98, 0.7
_FINALS_SECONDS = 2.5
# A candidate that takes this many times what the default took to verify, and this long, has hung.
_HUNG, _HUNG_SECONDS = 20, 30


@dataclass
class _Entrant:
    schedule: str
    artifact: Artifact
    # Its time as a fraction of the default's.
    time: float


class Search:
    """Candidates compile on all workers, and then one worker times while the others rest."""

    def __init__(self, task: Task, supply: Supply, pool: Pool, device: str | None) -> None:
        self._task, self._supply, self._pool = task, supply, pool
        self._place = task, device, torch.get_num_threads()
        self._timer = pool.workers[0]
        self._entrants: list[_Entrant] = []
        self._rejected: list[Rejection] = []
        self._tried: set[str] = set()

    def run(
        self,
        deadline: float,
        device_name: str,
        known_faults: Sequence[Rejection] = (),
        report: Callable[[int, float], None] = lambda tried, speed_up: None,
    ) -> Tuning:
        """Raises if the default itself fails. `deadline` is by `time.monotonic`."""
        started, patience = time.monotonic(), self._timer.seconds
        self._rejected += known_faults
        skipped = {rejection.schedule for rejection in known_faults} - {self._supply.default}
        turn_seconds = 0.0
        while not self._tried or time.monotonic() + turn_seconds < deadline - _FINALS_SECONDS:
            begun = time.monotonic()
            progress = (begun - started) / max(deadline - started, 1e-3) if self._tried else 0
            if not (some := self._next(skipped, progress)):
                break
            for schedule, built in zip(some, self._supply.build(some)):
                self._tried.add(schedule)
                if self._entrants:
                    self._timer.seconds = self._hung_seconds
                    self._try(schedule, built)
                    self._timer.seconds = patience
                else:
                    self._enter_default(schedule, built)
            turn_seconds = (time.monotonic() - begun) * 0.7
            report(len(self._tried), 1 / self._best.time)
        winner, median_us, default_us = self._finals()
        facts = winner.schedule, median_us, default_us, len(self._tried), tuple(self._rejected)
        return Tuning(self._task.key, device_name, time.time(), self._task.label, *facts)

    @property
    def _best(self) -> _Entrant:
        return min(self._entrants, key=lambda entrant: entrant.time)

    def _next(self, skipped: set[str], progress: float) -> list[str]:
        supply, seen = self._supply, self._tried | skipped
        best = self._best.schedule if self._entrants else supply.default
        chosen: dict[str, None] = {}
        for schedule in itertools.chain([supply.default], supply.offer(best, seen, progress)):
            if schedule not in seen:
                chosen[schedule] = None
            if len(chosen) == 2 * len(self._pool.workers):
                break
        return list(chosen)

    def _enter_default(self, schedule: str, built: Built) -> None:
        if isinstance(built, StridewiseError):
            raise built
        started = time.monotonic()
        if fault := self._timer.call(bench.fault_of, self._place, built):
            raise StridewiseError(f"the default schedule fails: {fault}")
        self._hung_seconds = max(_HUNG * (time.monotonic() - started), _HUNG_SECONDS)
        self._entrants.append(_Entrant(schedule, built, 1))

    def _try(self, schedule: str, built: Built) -> None:
        if isinstance(built, StridewiseError):
            self._reject(schedule, str(built))
            return
        best = self._best
        try:
            if min(self._duel(built, best, _GLANCE)) > _TOO_SLOW:
                return
            if fault := self._timer.call(bench.fault_of, self._place, built):
                self._reject(schedule, fault)
                return
            ratio = statistics.median(self._duel(built, best, _HEAT))
        except WorkerLostError as error:
            self._reject(schedule, str(error))
            return
        self._entrants.append(_Entrant(schedule, built, best.time * ratio))

    def _reject(self, schedule: str, reason: str) -> None:
        self._rejected.append(Rejection(schedule, reason))

    def _finals(self) -> tuple[_Entrant, float, float]:
        """The last race is a fresh one: whoever is picked as the fastest has also been lucky."""
        default, *others = self._entrants
        finalists = sorted(others, key=lambda entrant: entrant.time)[:_FINALISTS]
        if len(finalists) > 1:
            timings = self._race([entrant.artifact for entrant in finalists], _FINAL)
            times = [statistics.median(_round_ratios(timing, timings[0])) for timing in timings]
            finalists = [finalists[times.index(min(times))]]
        usual, *ours = self._race([entrant.artifact for entrant in (default, *finalists)], _FINAL)
        if finalists:
            ratios = _round_ratios(ours[0], usual)
            won = sum(ratio < 1 for ratio in ratios) / len(ratios)
            if (ratio := statistics.median(ratios)) < _CLEAR_LEAD and won >= _ROUNDS_WON:
                return finalists[0], ratio * usual.median_us, usual.median_us
        return default, usual.median_us, usual.median_us

    def _duel(self, artifact: Artifact, other: _Entrant, effort: Effort) -> list[float]:
        return _round_ratios(*self._race([artifact, other.artifact], effort))

    def _race(self, artifacts: Sequence[Artifact], effort: Effort) -> list[Timing]:
        return self._timer.call(bench.race, self._place, artifacts, effort)


def _round_ratios(ours: Timing, theirs: Timing) -> list[float]:
    """Within a round, the machine's drift cancels."""
    return [statistics.median(a) / statistics.median(b) for a, b in zip(ours.rounds, theirs.rounds)]
