"""Supplies a search with candidates: compiled on demand, or precompiled in a bundle."""

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Protocol

from stridewise.core.artifact import Artifact
from stridewise.errors import StridewiseError
from stridewise.formats.bundle import read_artifact
from stridewise.runtime_bench.tuning.tasks import Task
from stridewise.workers import Pool

Built = Artifact | StridewiseError


class Supply(Protocol):
    """A source of schedules to try, and of their binaries."""

    @property
    def default(self) -> str:
        """The schedule that the compiler picks without tuning."""

    def offer(self, best: str, tried: Set[str], progress: float) -> Iterator[str]:
        """Yield schedules to try next, possibly with repeats.

        `progress` is the fraction of the search's time that has been used.
        """

    def build(self, schedules: Sequence[str]) -> list[Built]:
        """Return the binary of each schedule, or the error from compiling it."""


class CompilingSupply:
    """Compiles candidates on demand: first other kinds of schedule, then the best's neighbours."""

    def __init__(self, task: Task, pool: Pool, earlier_winner: str | None) -> None:
        from stridewise.runtime_bench.tuning.candidates import first_schedules

        self._task, self._pool = task, pool
        self.default, *self._first = first_schedules(task.problem, task.target, task.options)
        self._first[:0] = [earlier_winner] if earlier_winner else []
        self._nearby: dict[str, list[str]] = {}

    def offer(self, best: str, tried: Set[str], progress: float) -> Iterator[str]:
        """Yield other kinds first until 40% of the time is used, and then neighbours first."""
        from stridewise.runtime_bench.tuning.candidates import nearby_schedules

        first = (schedule for schedule in self._first if schedule not in tried)
        if progress < 0.4:
            yield from first
        if best not in self._nearby:
            task = self._task
            self._nearby[best] = nearby_schedules(task.problem, task.target, task.options, best)
        yield from self._nearby[best]
        yield from first
        yield from itertools.chain(*reversed(self._nearby.values()))

    def build(self, schedules: Sequence[str]) -> list[Built]:
        """Compile the schedules in parallel, on the pool's workers."""
        from stridewise.runtime_bench.tuning.discovery import build_candidate

        return list(self._pool.map(build_candidate, [(self._task, each) for each in schedules]))


class BundledSupply:
    """Reads precompiled candidates from a bundle."""

    def __init__(self, path: Path, members: Mapping[str, int]) -> None:
        self._path, self._members = path, members
        self.default = next(iter(members))

    def offer(self, best: str, tried: Set[str], progress: float) -> Iterator[str]:
        """Return the bundle's schedules in their stored order."""
        return iter(self._members)

    def build(self, schedules: Sequence[str]) -> list[Built]:
        """Read each schedule's binary from the bundle."""
        return [read_artifact(self._path, self._members[schedule]) for schedule in schedules]
