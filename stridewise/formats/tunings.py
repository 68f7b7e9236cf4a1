"""A tuning result and its key. Needs no compiler.

Tuning files store these by field name: add fields with defaults, and never rename one.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass

from stridewise.core.serialization import to_json
from stridewise.core.targets import Target

# The metadata of a field that has no bearing on which schedule is best.
NOT_IN_KEY = {"in_key": False}


@dataclass(frozen=True)
class Key:
    """What a tuning applies to: a problem, a machine and a version of a generator."""

    # A digest of the shapes, layouts, dtype, epilogue and allowed algorithms.
    problem: str
    # The hardware that the schedule was planned for, as its target's `machine` says.
    machine: str
    # The generator's `schedule_version`.
    generator: str


@dataclass(frozen=True)
class Rejection:
    """A candidate schedule that the tuner discarded, and why."""

    schedule: str
    reason: str


@dataclass(frozen=True)
class Tuning:
    """The result of tuning one problem on one device.

    Schedules are JSON. The winner may be the default, if nothing beat it.
    """

    key: Key
    device: str
    # Seconds since 1970.
    measured: float
    label: str
    schedule: str
    median_us: float
    default_us: float
    tried: int = 0
    # Candidates that did not compile, crashed, hung or gave a wrong result.
    rejected: tuple[Rejection, ...] = ()

    @property
    def speed_up(self) -> float:
        """How many times as fast the winner is as the default schedule."""
        return self.default_us / self.median_us


def key_of(problem: object, allowances: Sequence[object], target: Target, version: str) -> Key:
    """Return a problem's key. It leaves out the fields that the problem marks `NOT_IN_KEY`."""
    described = to_json(problem)
    for each in fields(problem) if is_dataclass(problem) else ():
        if each.metadata == NOT_IN_KEY:
            del described[each.name]
    digest = hashlib.sha256(json.dumps([described, *to_json(allowances)]).encode())
    return Key(digest.hexdigest()[:24], target.machine, version)
