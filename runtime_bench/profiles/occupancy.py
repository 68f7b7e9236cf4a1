"""How full a kernel keeps a GPU's processors, from what the compiler says that it needs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.core.artifact import REGISTERS, SHARED_MEMORY_BYTES, WORKGROUP_SIZE, Dispatch
from stridewise.core.targets import GpuTarget, Target

GRID = "grid"


class _Processor(NamedTuple):
    """A multiprocessor or a compute unit, by its makers' figures."""

    schedulers: int
    # For each scheduler: its subgroups, and a lane's registers, which it hands out by the grain.
    subgroups: int
    registers: int
    grain: int
    workgroups: int
    # Shared memory that the driver takes for each workgroup.
    reserved_bytes: int = 0


_PROCESSORS = {
    arch: processor
    for names, processor in {
        "sm_75": _Processor(4, 8, 512, 8, 16),
        "sm_80 sm_90 sm_100 sm_103": _Processor(4, 16, 512, 8, 32, 1024),
        "sm_86 sm_87": _Processor(4, 12, 512, 8, 16, 1024),
        "sm_89 sm_110 sm_120 sm_121": _Processor(4, 12, 512, 8, 24, 1024),
        "gfx908": _Processor(4, 10, 256, 4, 40),
        "gfx90a gfx942 gfx950": _Processor(4, 8, 512, 8, 32),
        "gfx1100 gfx1101 gfx1151 gfx1200 gfx1201": _Processor(2, 16, 1536, 24, 32),
    }.items()
    for arch in names.split()
}


@dataclass(frozen=True)
class Occupancy:
    """The share of the card's places for subgroups that a launch can fill at once."""

    fraction: float
    # What keeps it from more.
    limit: str | None
    # The grid's workgroups for each of the card's processors.
    depth: float | None = None


def occupancy_of(dispatch: Dispatch, target: Target) -> Occupancy | None:
    """None where the card or the kernel's registers are unknown."""
    needs = dispatch.resources
    if not (isinstance(target, GpuTarget) and (processor := _PROCESSORS.get(target.arch))):
        return None
    if not (needs.get(REGISTERS) and needs.get(WORKGROUP_SIZE)):
        return None
    subgroups = math.ceil(needs[WORKGROUP_SIZE] / target.subgroup_size)
    places = processor.schedulers * processor.subgroups
    registers = math.ceil(needs[REGISTERS] / processor.grain) * processor.grain
    shared = max(needs.get(SHARED_MEMORY_BYTES, 0) + processor.reserved_bytes, 1)
    depth = math.prod(dispatch.grid) / target.processors if dispatch.grid else None
    resident = {
        "workgroup size": min(places // subgroups, processor.workgroups),
        "registers": processor.registers // registers * processor.schedulers // subgroups,
        "shared memory": (target.shared_memory_bytes + processor.reserved_bytes) // shared,
        GRID: math.inf if depth is None else depth,
    }
    limit = min(resident, key=resident.__getitem__)
    fraction = resident[limit] * subgroups / places
    return Occupancy(fraction, limit if fraction < 1 else None, depth)
