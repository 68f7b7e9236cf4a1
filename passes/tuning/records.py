"""A tuning result and its key. Needs neither torch nor IREE.

Tuning files store these by field name: add fields with defaults, and never rename one.
"""

import hashlib
import json
from dataclasses import dataclass

from stridewise.passes.artifact import Options
from stridewise.passes.compiler.cache import source_digest
from stridewise.passes.kernels.precision import allows_tf32
from stridewise.passes.kernels.problem import Problem
from stridewise.passes.targets import TF32, CpuTarget, Target
from stridewise.serialization import to_json


@dataclass(frozen=True)
class Key:
    # A digest of the shapes, layouts, dtype, epilogue and allowed algorithms.
    problem: str
    # What a schedule was planned for, as `machine_of` writes it.
    machine: str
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


def key_for(problem: Problem, target: Target, options: Options) -> Key:
    winograd = options.winograd and isinstance(target, CpuTarget)
    allowed = (winograd, *[TF32] * allows_tf32(problem, target, options))
    digest = hashlib.sha256(json.dumps(to_json((problem, *allowed))).encode())
    return Key(digest.hexdigest()[:24], machine_of(target), kernel_generator())


def machine_of(target: Target) -> str:
    if isinstance(target, CpuTarget):
        return f"{target.name} lanes={target.lanes} threads={target.cores}"
    return target.name


def kernel_generator() -> str:
    """A digest of the code that turns a schedule into a kernel: a time holds for that code only."""
    return source_digest("kernels")[:12]
