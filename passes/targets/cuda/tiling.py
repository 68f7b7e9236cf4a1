"""The sizes of a tensor-core kernel that follow from a GEMM and a schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from stridewise.core.dtypes import F32, FP8_TYPES
from stridewise.core.sizes import is_static, typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.kernels.gemm.nest import Nest, nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.kernels.maps.problem import instructions_in
from stridewise.passes.targets.cuda.approximations import approximated
from stridewise.passes.targets.cuda.implicit_gemm import LINE_BYTES, ImplicitGemm, implicit_gemm
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule, Unit
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS

WARP = 32
# The swizzle is a function of the address, and repeats after eight lines.
SWIZZLE_LINES = 8
TILE_ALIGNMENT = SWIZZLE_LINES * LINE_BYTES
# This many threads copy one line.
LINE_THREADS = 8

_REGISTER_FILE, _MOST_REGISTERS, _REGISTER_GRAIN = 2**16, 255, 8
_SCHEDULERS, _MOST_THREADS = 4, 1536
# A multiprocessor has this much more than one workgroup may take, and keeps as much for each.
_RESERVED_BYTES = 1024


@dataclass(frozen=True, eq=False)
class Tiling:
    """A GEMM under one schedule: its grid, its shared memory, its registers and its occupancy."""

    gemm: ImplicitGemm
    schedule: TensorCoreSchedule
    # The estimated instructions of the epilogue, for one element. It is 0 only if there is none.
    epilogue: int

    @property
    def sides(self) -> tuple[str, str]:
        """The sides of the GEMM that are the instruction's M and N."""
        return (COLUMNS, ROWS) if self.schedule.swap else (ROWS, COLUMNS)

    @cached_property
    def block(self) -> dict[str, int]:
        """The size of a workgroup's block along each side."""
        return dict(zip(self.sides, self.schedule.block))

    @property
    def threads(self) -> int:
        """The number of threads in a workgroup."""
        return WARP * math.prod(self.schedule.warps)

    @cached_property
    def grid(self) -> dict[str, int]:
        """The number of blocks along each axis, the last axis fastest.

        Those that share a part of the longer operand run together, and so find it in L2.
        """
        gemm = self.gemm
        counts = {side: ceil_div(gemm.sides[side].size, n) for side, n in self.block.items()}
        longer, shorter = sorted(counts, key=lambda side: -typical(gemm.sides[side].size))
        return {
            "split": self.schedule.splits,
            "g": gemm.nest.extents["g"],
            longer: counts[longer],
            "phase": len(gemm.every_phase),
            shorter: counts[shorter],
        }

    @property
    def blocks(self) -> int:
        """The number of places in `grid`."""
        return math.prod(self.grid.values())

    @property
    def workgroups(self) -> int:
        """The number of workgroups in the launch."""
        return self.schedule.persistent or self.blocks

    @property
    def shared_blocks(self) -> int:
        """The number of blocks, the last ones, whose steps stream-K shares out."""
        return self.blocks % self.schedule.persistent if self.schedule.sharers else 0

    def steps(self, k_size: int) -> int:
        """Return the number of K steps that each split takes."""
        return ceil_div(k_size, self.gemm.line * self.schedule.splits)

    def ahead(self, steps: int) -> int:
        """Return the number of steps whose copies have started when the first is multiplied.

        A stage is free again only at the barrier that follows the wait for its MMAs.
        """
        stages = self.schedule.stages
        return steps if is_static(steps) and steps <= stages else stages - 1 - self.schedule.overlap

    def has_halo(self, side: str) -> bool:
        """Return whether a side's tiles have a halo, which only the windowed operand's can."""
        return side == ROWS and bool(self.gemm.halo)

    @cached_property
    def lines(self) -> dict[str, int]:
        """The number of lines in each side's tile. A transposed tile holds whole squares."""
        gemm, lines = self.gemm, {}
        for side, size in self.block.items():
            multiple = gemm.line if gemm.operands[side].transposed else SWIZZLE_LINES
            lines[side] = round_up(size + self.has_halo(side) * gemm.halo_rows, multiple)
        return lines

    @cached_property
    def stages(self) -> dict[str, int]:
        """The number of stages of each side. A tile with a halo serves many steps, so two do."""
        gemm = self.gemm
        steps = self.steps(max(gemm.k_sizes))
        most = self.schedule.stages
        counts = dict.fromkeys(self.block, min(most, steps) if is_static(steps) else most)
        if gemm.halo:
            taps = gemm.halo_tap_counts
            tiles = (self.steps(k_size) // n for k_size, n in zip(gemm.k_sizes, taps) if n)
            counts[ROWS] = min(2, max(tiles, default=0))
        return counts

    def tile_bytes(self, side: str) -> int:
        """Return the bytes in one stage of a side."""
        return self.lines[side] * LINE_BYTES

    @property
    def stores_transposed(self) -> bool:
        """Whether the result is contiguous along the instruction's M rather than its N."""
        return self.gemm.result_order != self.sides

    @cached_property
    def staged_bytes(self) -> int:
        """The size of an accumulator as it passes through shared memory on its way out.

        It is narrowed before that only if nothing else is left to do to it.
        """
        can_pack = self.schedule.unit == "wgmma" or not self.stores_transposed
        final = self.schedule.splits == 1 and not self.epilogue
        return 2 if final and can_pack and self.gemm.element_bytes == 2 else 4

    @cached_property
    def staging_pitch(self) -> int:
        """The bytes from one line of the staged result to the next.

        It is an odd multiple of what a warp writes to a line, which avoids bank conflicts.
        """
        grain = 32 if self.staged_bytes == 4 and not self.stores_transposed else 16
        line = self.block[self.gemm.result_order[1]] * self.staged_bytes
        return (ceil_div(line, grain) | 1) * grain

    @cached_property
    def _ring_bytes(self) -> int:
        return sum(count * self.tile_bytes(side) for side, count in self.stages.items())

    @property
    def staging_offset(self) -> int:
        """Where the result is staged: over the tiles, unless the next block's are on their way."""
        return self._ring_bytes if self.schedule.persistent else 0

    @cached_property
    def shared_bytes(self) -> int:
        """The shared memory of a workgroup, with room to align what may start unaligned."""
        staging = self.block[self.gemm.result_order[0]] * self.staging_pitch
        return max(self._ring_bytes, self.staging_offset + staging) + TILE_ALIGNMENT

    def copies(self, side: str) -> int:
        """Return the number of 16-byte copies that a thread makes for one tile of a side."""
        return ceil_div(self.lines[side] * LINE_THREADS, self.threads)

    @cached_property
    def registers(self) -> int:
        """An estimate of the fewest registers that a thread needs so as not to spill."""
        schedule, gemm = self.schedule, self.gemm
        accumulators = math.prod(schedule.block) // self.threads
        rows, columns = (size // count for size, count in zip(schedule.block, schedule.warps))
        fragments = rows // 4 + columns // 4
        if schedule.unit == "wgmma":
            fragments = rows if gemm.element_bytes == 4 else 0
        elif gemm.element_bytes == 4:
            # They are held before and after rounding.
            fragments = 2 * fragments + 16
        elif gemm.nest.dtype in FP8_TYPES:
            # Before Blackwell, ptxas may widen them to f16.
            fragments = 3 * fragments + 16
        addresses = (2 if gemm.halo else 3) * self.copies(ROWS) * gemm.is_gathered
        return (
            accumulators
            + fragments
            + addresses
            + self.copies(COLUMNS)
            + 24
            + 16 * bool(schedule.persistent)
        )

    @property
    def resident_by_registers(self) -> int:
        """The workgroups that a multiprocessor has registers and threads for."""
        warp = WARP * round_up(self.registers, _REGISTER_GRAIN)
        warps = _REGISTER_FILE // _SCHEDULERS // warp * _SCHEDULERS
        resident = min(warps * WARP, _MOST_THREADS) // self.threads
        return resident if self.registers <= _MOST_REGISTERS else 0

    def resident(self, target: GpuTarget) -> int:
        """Return how many workgroups one multiprocessor holds at a time, or 0 if none fits."""
        memory = target.shared_memory_bytes + _RESERVED_BYTES
        return min(self.resident_by_registers, memory // (self.shared_bytes + _RESERVED_BYTES))

    @property
    def is_sound(self) -> bool:
        """Whether any persistent grid suits the GEMM, and each tile with a halo arrives in time.

        It has to arrive during the steps that read the one before it.
        """
        gemm, schedule = self.gemm, self.schedule
        if (schedule.persistent or schedule.sharers) and not self._can_persist:
            return False
        if not gemm.halo:
            return True
        return schedule.splits == 1 and all(
            self.steps(k_size) == taps or taps >= self.ahead(self.steps(k_size)) + schedule.overlap
            for k_size, taps in zip(gemm.k_sizes, gemm.halo_tap_counts)
        )

    @property
    def _can_persist(self) -> bool:
        gemm, schedule = self.gemm, self.schedule
        if len(gemm.k_sizes) > 1 or not is_static(self.blocks, *gemm.k_sizes):
            return False
        if schedule.splits > 1 or not schedule.sharers <= schedule.persistent:
            return False
        steps, shared = self.steps(gemm.k_sizes[0]), self.shared_blocks
        # Each sharer gets at least one step, and touches at most two blocks.
        shares_well = shared <= schedule.sharers <= shared * steps and not (gemm.halo and shared)
        return steps > 0 and shares_well


def epilogue_cost(problem: GemmProblem) -> int:
    """Return the value of `Tiling.epilogue` for a problem."""
    return 0 if problem.term is None else max(instructions_in(approximated(problem.term)), 1)


def gemm_on_unit(nest: Nest, unit: Unit) -> ImplicitGemm:
    """Return the GEMM view of a nest, with the packing that the instruction `unit` needs."""
    return implicit_gemm(nest, rounds_columns=unit == "wgmma" and nest.dtype == F32)


def tiling_of(problem: GemmProblem, schedule: TensorCoreSchedule) -> Tiling:
    """Return the tiling of a problem under a schedule."""
    gemm = gemm_on_unit(nest_of(problem), schedule.unit).with_halo(schedule.halo)
    return Tiling(gemm, schedule, epilogue_cost(problem))
