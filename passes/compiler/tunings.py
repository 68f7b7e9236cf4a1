"""A tuning result and its key. Needs no compiler.

Tuning files store these by field name: add fields with defaults, and never rename one.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stridewise.serialization import to_json

if TYPE_CHECKING:
    from stridewise.passes.ops.generator import Generator


@dataclass(frozen=True)
class Key:
    # A digest of the shapes, layouts, dtype, epilogue and allowed algorithms.
    problem: str
    # What a schedule was planned for, as its target's `machine` says.
    machine: str
    # The generator's `schedule_version`.
    generator: str


@dataclass(frozen=True)
class Rejection:
    schedule: str
    reason: str


@dataclass(frozen=True)
class Tuning:
    """Schedules are JSON. The winner may be the default, if nothing beat it."""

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
        return self.default_us / self.median_us


def key_for(generator: "Generator[Any, Any]", problem: object) -> Key:
    digest = hashlib.sha256(json.dumps(to_json((problem, *generator.allowances(problem)))).encode())
    return Key(digest.hexdigest()[:24], generator.target.machine, generator.schedule_version)
