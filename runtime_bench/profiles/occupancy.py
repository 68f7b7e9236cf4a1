"""Computes a kernel's theoretical occupancy from the resources that the compiler reports.

A processor is an NVIDIA SM or an AMD compute unit, and a subgroup is a warp or a wavefront.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.core.artifact import REGISTERS, SHARED_MEMORY_BYTES, WORKGROUP_SIZE, Dispatch
from stridewise.core.targets import GpuTarget, Target

GRID = "grid"


class _Processor(NamedTuple):
    """The limits of an SM or a compute unit, as its vendor publishes them."""

    schedulers: int
    # These are for each scheduler: its resident subgroups, and the registers of one lane, which it
    # allocates in multiples of `granularity`.
    subgroups: int
    registers: int
    granularity: int
    workgroups: int
    # Shared memory that the driver takes for each workgroup.
    reserved_bytes: int = 0
    # Its shared memory, where that is more than the target lets one workgroup have.
    shared_bytes: int = 0
    # The processors among which a workgroup can be spread.
    pooled: int = 1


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
        # Vulkan's subgroups have 64 lanes there, so each lane gets half of the registers.
        # RADV spreads a workgroup over a pair of compute units.
        "rdna2": _Processor(2, 16, 512, 8, 16, shared_bytes=64 * 1024, pooled=2),
        "rdna3": _Processor(2, 16, 768, 12, 16, shared_bytes=64 * 1024, pooled=2),
    }.items()
    for arch in names.split()
}


@dataclass(frozen=True)
class Occupancy:
    """The fraction of the GPU's maximum of resident subgroups that a launch can reach."""

    fraction: float
    # The resource that limits it, or None at full occupancy.
    limit: str | None
    # The grid's workgroups for each of the GPU's processors.
    depth: float | None = None


def occupancy_of(dispatch: Dispatch, target: Target) -> Occupancy | None:
    """Return a launch's occupancy, or None if the GPU or the kernel's registers are unknown."""
    resources = dispatch.resources
    if not (isinstance(target, GpuTarget) and (processor := _PROCESSORS.get(target.arch))):
        return None
    if not (resources.get(REGISTERS) and resources.get(WORKGROUP_SIZE)):
        return None
    subgroups = math.ceil(resources[WORKGROUP_SIZE] / target.subgroup_size)
    max_subgroups = processor.schedulers * processor.subgroups
    registers = math.ceil(resources[REGISTERS] / processor.granularity) * processor.granularity
    shared = max(resources.get(SHARED_MEMORY_BYTES, 0) + processor.reserved_bytes, 1)
    capacity = processor.shared_bytes or target.shared_memory_bytes + processor.reserved_bytes
    per_processor = math.prod(dispatch.grid) / target.processors if dispatch.grid else None
    by_registers = processor.registers // registers * processor.schedulers

    def fitting(room: int, each: int) -> float:
        return room * processor.pooled // each / processor.pooled

    resident = {
        "workgroup size": min(fitting(max_subgroups, subgroups), processor.workgroups),
        "registers": fitting(by_registers, subgroups),
        "shared memory": fitting(capacity, shared),
        GRID: math.inf if per_processor is None else per_processor,
    }
    limit = min(resident, key=resident.__getitem__)
    fraction = resident[limit] * subgroups / max_subgroups
    return Occupancy(fraction, limit if fraction < 1 else None, per_processor)
