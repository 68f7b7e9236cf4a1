"""Estimates how much a case's time changed between two runs, apart from the machine's drift.

Drift is a change in the speed of the machine itself. To cancel it, each round times a reference
(torch on unchanged work) beside our kernel. A run's level is the median over its rounds of log(ours
/ reference), and the change is exp(new level - old level). The margin adds the noise of both
levels, an allowance for differences between processes, and a share of the correction.

The arithmetic is in logarithms, where twice as slow and twice as fast are the same distance.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.runtime_bench.profiles.results import Timing

# Two processes differ by this much in ways that no sample shows, such as where memory lands.
BETWEEN_PROCESSES = math.log(1.05)
# Our kernel and torch's do not suffer alike from a busy machine, so a correction is in doubt.
DOUBT_IN_A_CORRECTION = 0.5
# What a machine may have drifted when there is no reference to tell.
UNSEEN_DRIFT = math.log(1.3)
# Beyond this much disagreement between rounds, the result comes with a caveat.
TOO_NOISY = math.log(1.15)
# No noise excuses a doubling: under a limit of 15%, one that reads as low as 1.56x still fails.
WIDEST_MARGIN = math.log(1.35)
FEWEST_ROUNDS = 3
# Beyond this, threads were waiting for cores, and times show the scheduler rather than the code.
WILDEST_DRIFT = math.log(2.5)


@dataclass(frozen=True)
class Change:
    """The estimated change in a case's time, as ratios of new to old: above 1 is slower."""

    # The ratio of the two medians.
    measured: float
    # The best estimate of what the code did, and the range in which the truth should lie.
    ratio: float
    low: float
    high: float
    # The machine's part, so that measured = ratio * drift. None where it was not taken out.
    drift: float | None = None
    # Why drift and a real change cannot be told apart.
    caveat: str | None = None

    @property
    def margin(self) -> float:
        """The uncertainty of `ratio`, as a fraction of it."""
        return self.high / self.ratio - 1


def change_against_reference(
    before: Timing, before_reference: Timing, after: Timing, after_reference: Timing
) -> Change:
    """Return the change with drift removed, using the reference that each run timed."""
    old, old_noise = _relative_level(before, before_reference)
    new, new_noise = _relative_level(after, after_reference)
    measured, ratio = after.median_us / before.median_us, math.exp(new - old)
    drift, noise = measured / ratio, math.hypot(old_noise, new_noise)
    margin = BETWEEN_PROCESSES + noise + DOUBT_IN_A_CORRECTION * abs(math.log(drift))
    (low, high), caveat = _bounds(ratio, margin), _noise_caveat(noise, before, after)
    if abs(math.log(drift)) > WILDEST_DRIFT:
        caveat = "the machine was far busier in one run"
        # Such a correction is no evidence against what was measured.
        low, high = min(low, measured), max(high, measured)
    return Change(measured, ratio, low, high, drift, caveat)


def change_without_reference(before: Timing, after: Timing, why: str) -> Change:
    """Return the measured change, with a margin for unseen drift and `why` as its caveat."""
    measured = after.median_us / before.median_us
    margin = UNSEEN_DRIFT + _noise_between(before, after)
    return Change(measured, measured, *_bounds(measured, margin), caveat=why)


def change_on_steady_machine(before: Timing, after: Timing) -> Change:
    """Return the measured change, with a margin for sampling noise only."""
    measured, noise = after.median_us / before.median_us, _noise_between(before, after)
    caveat = _noise_caveat(noise, before, after)
    return Change(measured, measured, *_bounds(measured, noise), caveat=caveat)


def is_usable(timing: Timing) -> bool:
    """Return whether a timing has samples, and all its medians are positive and finite.

    A clock too coarse for the call gives zeros, which have no ratio.
    """
    medians = [statistics.median(samples) for samples in timing.rounds if samples]
    return bool(medians) and all(0 < median < math.inf for median in (*medians, timing.median_us))


def _bounds(ratio: float, margin: float) -> tuple[float, float]:
    factor = math.exp(min(margin, WIDEST_MARGIN))
    return ratio / factor, ratio * factor


def _noise_caveat(noise: float, *timings: Timing) -> str | None:
    if any(len(timing.rounds) < FEWEST_ROUNDS for timing in timings):
        return "there are too few rounds"
    return "the rounds are too noisy" if noise > TOO_NOISY else None


def _round_levels(timing: Timing) -> list[float]:
    return [math.log(statistics.median(samples)) for samples in timing.rounds if samples]


def _relative_level(ours: Timing, reference: Timing) -> tuple[float, float]:
    """Return log(our time / the reference's) and its noise. Drift cancels within each round."""
    # A slow way of calling drops out of the later rounds, so only the first ones may pair up.
    levels = [a - b for a, b in zip(_round_levels(ours), _round_levels(reference))]
    if len(levels) < FEWEST_ROUNDS:
        return math.log(ours.median_us / reference.median_us), _noise_between(ours, reference)
    return statistics.median(levels), _noise_of_median(levels)


def _noise_between(*timings: Timing) -> float:
    return math.hypot(*map(_noise, timings))


def _noise(timing: Timing) -> float:
    levels = _round_levels(timing)
    return _noise_of_median(levels) if len(levels) >= FEWEST_ROUNDS else math.log1p(timing.spread)


def _noise_of_median(levels: Sequence[float]) -> float:
    """Return half the width of the median's 95% confidence interval.

    The interval comes from ranks, because timings are far from normally distributed.
    """
    ordered = sorted(levels)
    outside = max(round(len(ordered) / 2 - math.sqrt(len(ordered))) - 1, 0)
    return (ordered[-1 - outside] - ordered[outside]) / 2
