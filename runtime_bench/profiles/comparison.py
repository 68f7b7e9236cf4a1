"""Compares two profiles: matches their cases and kernels, and gives each case a verdict."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stridewise.core.artifact import Dispatch
from stridewise.core.targets import names_a_cpu
from stridewise.runtime_bench.profiles import drift, results
from stridewise.runtime_bench.profiles.drift import Change
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseResult, Environment, KernelResult

Verdict = Literal["broken", "slower", "unclear", "same", "faster", "fixed", "untimed"]

# A change this large that is still within its margin is "unclear" rather than "same".
NOTABLE_RATIO = 1.1

# Our digest changes with the schedule, and IREE renumbers its own kernels when one is added.
_UNSTABLE_PARTS = re.compile(r"_[0-9a-f]{8}$|(?<=dispatch)_\d+")


@dataclass(frozen=True)
class KernelPair:
    """A kernel launch in the old run and its match in the new one.

    One side is None for a kernel that only one run has.
    """

    before: KernelResult | None
    after: KernelResult | None

    @property
    def dispatch(self) -> Dispatch:
        """The new run's dispatch, or the old run's if the kernel was removed."""
        return next(kernel.dispatch for kernel in (self.after, self.before) if kernel)

    @property
    def name(self) -> str:
        """The kernel's name, from the new run if that has the kernel."""
        return self.dispatch.name

    @property
    def kind(self) -> str:
        """The kernel's kind, from the new run if that has the kernel."""
        return next(kernel.kind for kernel in (self.after, self.before) if kernel)

    @property
    def before_us(self) -> float | None:
        """The median in the old run, or None if the kernel was absent or untimed."""
        return self.before.median_us if self.before else None

    @property
    def after_us(self) -> float | None:
        """The median in the new run, or None if the kernel is absent or untimed."""
        return self.after.median_us if self.after else None

    @property
    def measured(self) -> float | None:
        """The new median over the old one.

        It includes the machine's drift, because no reference is timed beside a single kernel.
        """
        return self.after_us / self.before_us if self.before_us and self.after_us else None

    @property
    def added_us(self) -> float:
        """The new median minus the old one, where a missing median counts as zero."""
        return (self.after_us or 0) - (self.before_us or 0)

    @property
    def remark(self) -> str:
        """A note on what changed: "added", "removed", "new schedule" or nothing."""
        if not (self.before and self.after):
            return "added" if self.after else "removed"
        return "new schedule" * (self.before.dispatch.schedule != self.after.dispatch.schedule)

    @property
    def counter_changes(self) -> list[str]:
        """A line of simulator counters for each run, or no lines if the counters are equal."""
        old, new = (kernel.counters if kernel else None for kernel in (self.before, self.after))
        sides = () if old == new else (("before", old), ("after", new))
        return [f"{side}: {counters}" for side, counters in sides if counters]


@dataclass(frozen=True)
class CasePair:
    """The results of one case in the old and the new run.

    `change` is None unless both runs verified and timed the case.
    """

    before: CaseResult
    after: CaseResult
    change: Change | None

    @property
    def verdict(self) -> Verdict:
        """The judgement on the case: by its statuses first, and then by its change in time."""
        statuses = (self.before.status, self.after.status)
        if statuses in (("ok", "wrong"), ("ok", "failed")):
            return "broken"
        if statuses in (("wrong", "ok"), ("failed", "ok")):
            return "fixed"
        if self.change is None:
            return "untimed"
        if self.change.low > 1:
            return "slower"
        if self.change.high < 1:
            return "faster"
        notable = not 1 / NOTABLE_RATIO < self.change.ratio < NOTABLE_RATIO
        return "unclear" if notable or self.change.caveat else "same"

    def fails_above(self, percent: float) -> bool:
        """Return whether the case broke, or slowed by more than `percent` plus its margin."""
        if self.change is None:
            return self.verdict == "broken"
        return self.change.low > 1 + percent / 100

    def may_be_above(self, percent: float) -> bool:
        """Return whether the estimated slowdown exceeds `percent`, but within its margin."""
        return self.change is not None and self.change.low <= 1 + percent / 100 < self.change.ratio

    @cached_property
    def kernels(self) -> list[KernelPair]:
        """The matched kernels of the two runs, with those that added the most time first."""
        return match_kernels(self.before.kernels, self.after.kernels)


@dataclass(frozen=True)
class Comparison:
    """The cases that two runs share, those that only one has, and warnings about the runs.

    `pairs` has the broken cases first, then the rest from most slowed to most sped up.
    """

    pairs: tuple[CasePair, ...]
    only_before: tuple[CaseResult, ...]
    only_after: tuple[CaseResult, ...]
    warnings: tuple[str, ...]

    def failures(self, percent: float) -> list[CasePair]:
        """Return the cases that broke, or slowed by more than `percent` plus their margin."""
        return [pair for pair in self.pairs if pair.fails_above(percent)]


def compare(before: Profile, after: Profile, *, steady: bool = False) -> Comparison:
    """Match the cases of two profiles by key, and compare each pair.

    `steady` trusts that the machine kept its speed, and compares the medians as they are.
    """
    old = {case.key: case for case in before.cases}
    new = {case.key: case for case in after.cases}
    pairs = [
        compare_case(old[key], case, before.environment, after.environment, steady=steady)
        for key, case in new.items()
        if key in old
    ]
    edits = (
        f"{pair.after.name} may not be the same model in both runs: its kernels differ"
        for pair in pairs
        if is_edited(pair.before, pair.after)
    )
    return Comparison(
        pairs=tuple(sorted(pairs, key=_badness, reverse=True)),
        only_before=tuple(case for key, case in old.items() if key not in new),
        only_after=tuple(case for key, case in new.items() if key not in old),
        warnings=(*differences(before.environment, after.environment), *edits),
    )


def compare_case(
    before: CaseResult,
    after: CaseResult,
    before_environment: Environment,
    after_environment: Environment,
    *,
    steady: bool = False,
) -> CasePair:
    """Compare two runs of a case, correcting for drift where a reference was timed in both."""
    if not all(
        case.status == "ok" and _has_timing(case, results.DIRECT) for case in (before, after)
    ):
        return CasePair(before, after, None)
    old, new = before.timings[results.DIRECT], after.timings[results.DIRECT]
    if steady:
        change = drift.change_on_steady_machine(old, new)
    elif why := _why_no_reference(before, after, before_environment, after_environment):
        change = drift.change_without_reference(old, new, why)
    elif before.yardstick and after.yardstick:
        change = drift.change_against_reference(old, before.yardstick, new, after.yardstick)
    elif is_edited(before, after):
        change = drift.change_without_reference(old, new, "the model changed, for torch too")
    else:
        old_torch, new_torch = before.timings[results.EAGER], after.timings[results.EAGER]
        change = drift.change_against_reference(old, old_torch, new, new_torch)
    return CasePair(before, after, change)


def is_edited(before: CaseResult, after: CaseResult) -> bool:
    """Return whether a model does different work in two runs, although its key is the same.

    A model's key is only its name. Its copy kernels depend on schedules, and do not count.
    """

    def work(case: CaseResult) -> Counter[object]:
        computing = (each.dispatch for each in case.kernels if each.dispatch.kind == "compute")
        return Counter((_stem(each), each.flops) for each in computing if each.flops)

    known = before.is_whole_model and before.kernels and after.kernels
    return bool(known) and (before.bytes, work(before)) != (after.bytes, work(after))


def differences(before: Environment, after: Environment) -> Iterator[str]:
    """Yield a sentence for each way in which the environments of two runs differ."""
    facts = [
        ("device", before.device, after.device),
        ("target", before.target, after.target),
        ("number of threads", str(before.threads), str(after.threads)),
        *(
            (f"{package} version", before.versions.get(package), after.versions.get(package))
            for package in {**before.versions, **after.versions}
        ),
        ("list of compiler flags", " ".join(before.flags), " ".join(after.flags)),
        ("list of options", " ".join(before.options), " ".join(after.options)),
        ("timing method", before.timing_method, after.timing_method),
    ]
    for fact, old, new in facts:
        if old != new:
            yield f"the {fact} differs: {old or 'none'} before, {new or 'none'} after"


def match_kernels(
    before: Sequence[KernelResult], after: Sequence[KernelResult]
) -> list[KernelPair]:
    """Pair the launches of two runs, and return those that added the most time first.

    Launches are matched in order, by ever looser keys: from name and module down to the name's
    stem.
    """
    likenesses: list[Callable[[Dispatch], Hashable]] = [
        lambda dispatch: (dispatch.name, dispatch.module),
        lambda dispatch: (_stem(dispatch), dispatch.module),
        lambda dispatch: dispatch.name,
        _stem,
    ]
    pairs = []
    old, new = dict(enumerate(before)), dict(enumerate(after))
    for likeness in likenesses:
        waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, kernel in old.items():
            waiting[likeness(kernel.dispatch)].append(index)
        for index, kernel in list(new.items()):
            if alike := waiting[likeness(kernel.dispatch)]:
                pairs.append(KernelPair(old.pop(alike.popleft()), new.pop(index)))
    pairs += [KernelPair(kernel, None) for kernel in old.values()]
    pairs += [KernelPair(None, kernel) for kernel in new.values()]
    return sorted(pairs, key=lambda pair: pair.added_us, reverse=True)


def _stem(dispatch: Dispatch) -> str:
    """Return a kernel's name without the parts that may change from one run to the next."""
    return _UNSTABLE_PARTS.sub("", dispatch.name)


def _has_timing(case: CaseResult, way: str) -> bool:
    return way in case.timings and drift.is_usable(case.timings[way])


def _why_no_reference(
    before: CaseResult, after: CaseResult, old: Environment, new: Environment
) -> str | None:
    """Return why torch's times cannot show the machine's drift, or None if they can."""
    if (before.device or old.device) != (after.device or new.device):
        return "the devices differ"
    if not (_has_timing(before, results.EAGER) and _has_timing(after, results.EAGER)):
        return "torch was not timed in both runs"
    if not (names_a_cpu(old.target) and names_a_cpu(new.target)):
        return "torch ran on the CPU, and the case did not"
    if old.versions.get("torch") != new.versions.get("torch"):
        return "the torch versions differ"
    if old.threads != new.threads:
        return "the numbers of threads differ"
    return None


def _badness(pair: CasePair) -> float:
    """Return a sort key that is highest for broken cases, and lowest for untimed ones."""
    if pair.change:
        return pair.change.ratio
    return {"broken": math.inf, "fixed": 0}.get(pair.verdict, -1)
