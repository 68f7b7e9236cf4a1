"""A profile that the dashboard has open, and follows while a run adds to it."""

import itertools
import os
import re
import shutil
import statistics
import tempfile
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, get_args, get_type_hints

from stridewise.errors import FileFormatError, InvalidValueError
from stridewise.formats.bundle import is_bundle
from stridewise.runtime_bench.profiles.ceilings import EXTRA
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import Environment, Status
from stridewise.runtime_bench.profiles.store import ProfileWriter
from stridewise.runtime_bench.profiles.summary import CaseSummary

SAMPLE = Path(__file__).with_name("sample.swp")


@dataclass(frozen=True)
class RunTotals:
    """The overall figures of a run, for its headlines and its share bars.

    A case's time is its count x its median. Only verified cases have one.
    """

    statuses: Counter[str]
    time_us: float | None
    costliest_us: float | None
    # Each case's share of copies among its kernels, weighted by the case's time.
    copy_share: float | None
    # The geometric mean over the cases.
    speed_against_torch: float | None

    @classmethod
    def of(cls, cases: Sequence[CaseSummary]) -> Self:
        """Compute the totals from the summaries of a run's cases."""
        costs = [cost_us(case) or 0 for case in cases]
        traced = [(t, c.copy_share) for t, c in zip(costs, cases) if c.copy_share is not None]
        traced_us = sum(cost for cost, _ in traced)
        speeds = [speed for case in cases if (speed := case.speed_against_torch) and speed > 0]
        return cls(
            Counter(case.standing for case in cases),
            sum(costs) or None,
            max(costs, default=0) or None,
            sum(cost * share for cost, share in traced) / traced_us if traced_us else None,
            statistics.geometric_mean(speeds) if speeds else None,
        )


def cost_us(case: CaseSummary) -> float | None:
    """Return a case's median times its number of calls, or None if it has no median."""
    return None if case.median_us is None else case.calls * case.median_us


@dataclass(frozen=True)
class News:
    """The cases that were written to a profile since it was last read.

    `replaced` means that a new run took the file's place, and `cases` is all of that run.
    """

    reader: ProfileReader
    inode: int
    replaced: bool
    cases: Sequence[CaseSummary]


class OpenProfile:
    """The case summaries and totals of a profile or a bundle, and a reader for the details."""

    def __init__(self, path: Path) -> None:
        self.path = self._file = path
        # The profile as it was before the dashboard last changed it.
        self.earlier: Path | None = None
        if is_bundle(path):
            from stridewise.runtime_bench.profiles.unrun import profile_of_bundle

            self._file = self._scratch / "bundle.swp"
            profile_of_bundle(path).save(self._file)
        self.reader = ProfileReader(self._file)
        self._inode = self._current_inode()
        self._revision = 0
        self._by_key: dict[str, CaseSummary] = {}
        self._add(_checked(self.reader.summaries(), path))

    @property
    def environment(self) -> Environment:
        """The device and the settings of the run."""
        return self.reader.environment

    def read_news(self) -> News | None:
        """Return what was written since the last `take`, or None if nothing was.

        It changes no state, so that it can wait for the writer's lock on another thread.
        """
        inode = self._current_inode()
        replaced = inode != self._inode
        reader = ProfileReader(self._file) if replaced else self.reader
        cases = _checked(reader.summaries(0 if replaced else self._revision), self.path)
        return News(reader, inode, replaced, cases) if cases or replaced else None

    def take(self, news: News) -> None:
        """Update the cases and the totals with the result of `read_news`."""
        if news.replaced:
            self.reader, self._inode, self._revision, self._by_key = news.reader, news.inode, 0, {}
        self._add(news.cases)

    def absorb(self, run: Profile, folder: Path) -> None:
        """Write another run's cases into this profile, replacing those with the same key.

        The file that the user opened is never changed: the first call switches to a copy in
        `folder`.
        """
        if self.earlier is None:
            copy = unused_path(folder, self.path.stem)
            replace(Profile.load(self._file), workload_id="").save(copy)
            self.earlier, self.path, self._file = self.path, copy, copy
        else:
            self.earlier = shutil.copyfile(self._file, self._scratch / "before.swp")
        device = run.environment.device
        elsewhere = device if device != self.environment.device else None
        with ProfileWriter.resume(self._file) as writer:
            if probed := run.extras.get(EXTRA):
                known = self.reader.extras().get(EXTRA)
                writer.set_extra(EXTRA, (known if isinstance(known, dict) else {}) | probed)
            for case in run.cases:
                writer.add(replace(case, device=elsewhere), run.code.get(case.key))

    @cached_property
    def _scratch(self) -> Path:
        folder = tempfile.mkdtemp(prefix="stridewise-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def _add(self, cases: Sequence[CaseSummary]) -> None:
        self._by_key.update((case.key, case) for case in cases)
        self._revision = max((case.revision for case in cases), default=self._revision)
        self.cases = list(self._by_key.values())
        self.totals = RunTotals.of(self.cases)

    def _current_inode(self) -> int:
        try:
            return self._file.stat().st_ino
        except OSError as error:
            raise InvalidValueError(f"cannot read {self.path}: {error.strerror}") from None


def unused_path(folder: Path, stem: str) -> Path:
    """Return the first name of the series run.swp, run-2.swp, ... that is free in `folder`."""
    stem = re.sub(r"-\d+$", "", stem)
    paths = (folder / f"{stem}{f'-{n}' * (n > 1)}.swp" for n in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _checked(cases: list[CaseSummary], path: Path) -> list[CaseSummary]:
    """Return the summaries, or raise if a value has the wrong type.

    SQLite lets any column hold any type, which would otherwise fail in the middle of drawing.
    """
    for (name, kind), values in zip(get_type_hints(CaseSummary).items(), zip(*cases)):
        if name == "status":
            sound = set(values) <= set(get_args(Status))
        else:
            sound = set(map(type, values)) <= set(get_args(kind) or [kind])
        if not sound:
            raise FileFormatError(f"{path} is damaged: a case has an impossible {name}")
    return cases
