"""The sizes that follow from a product and a schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from stridewise.core.dtypes import F32
from stridewise.core.sizes import is_static, typical
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.kernels.gemm.nest import Nest, nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.cuda.implicit_gemm import LINE_BYTES, ImplicitGemm, implicit_gemm
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule, Unit
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS

WARP = 32
# The swizzle is a function of the address, and repeats after eight lines.
SWIZZLE_LINES = 8
PANEL_ALIGNMENT = SWIZZLE_LINES * LINE_BYTES
# Threads that copy one line.
LINE_THREADS = 8

_REGISTER_FILE, _MOST_REGISTERS, _REGISTER_GRAIN = 2**16, 255, 8
_SCHEDULERS, _MOST_THREADS = 4, 1536
# A multiprocessor has this much more than one workgroup may take, and keeps as much for each.
_RESERVED_BYTES = 1024


@dataclass(frozen=True, eq=False)
class Tiling:
    product: ImplicitGemm
    schedule: TensorCoreSchedule
    has_epilogue: bool

    @property
    def sides(self) -> tuple[str, str]:
        """Those of the instruction's M and N."""
        return (COLUMNS, ROWS) if self.schedule.swap else (ROWS, COLUMNS)

    @cached_property
    def block(self) -> dict[str, int]:
        return dict(zip(self.sides, self.schedule.block))

    @property
    def threads(self) -> int:
        return WARP * math.prod(self.schedule.warps)

    @cached_property
    def grid(self) -> dict[str, int]:
        """Workgroups that share the longer operand run together, and meet in L2."""
        product = self.product
        counts = {side: ceil_div(product.sides[side].size, n) for side, n in self.block.items()}
        longer, shorter = sorted(counts, key=lambda side: -typical(product.sides[side].size))
        return {
            "split": self.schedule.splits,
            "g": product.nest.extents["g"],
            longer: counts[longer],
            "phase": len(product.every_phase),
            shorter: counts[shorter],
        }

    @property
    def workgroups(self) -> int:
        return math.prod(self.grid.values())

    def steps(self, depth: int) -> int:
        return ceil_div(depth, self.product.line * self.schedule.splits)

    def ahead(self, steps: int) -> int:
        """The steps whose copies have started when the first is multiplied.

        A slot is free again only at the barrier behind the wait for its products.
        """
        stages = self.schedule.stages
        return steps if is_static(steps) and steps <= stages else stages - 1 - self.schedule.overlap

    def has_halo(self, side: str) -> bool:
        return side == ROWS and bool(self.product.halo)

    @cached_property
    def lines(self) -> dict[str, int]:
        """Of each side's panel. A transposed one is a square of lines for each line's width."""
        product, lines = self.product, {}
        for side, size in self.block.items():
            multiple = product.line if product.operands[side].transposed else SWIZZLE_LINES
            lines[side] = round_up(size + self.has_halo(side) * product.halo_rows, multiple)
        return lines

    @cached_property
    def slots(self) -> dict[str, int]:
        """Panels of each side. One with a halo serves many steps, so two are enough."""
        product = self.product
        steps = self.steps(max(product.depths))
        stages = self.schedule.stages
        slots = dict.fromkeys(self.block, min(stages, steps) if is_static(steps) else stages)
        if product.halo:
            taps = product.halo_tap_counts
            panels = (self.steps(depth) // n for depth, n in zip(product.depths, taps) if n)
            slots[ROWS] = min(2, max(panels, default=0))
        return slots

    def panel_bytes(self, side: str) -> int:
        return self.lines[side] * LINE_BYTES

    @property
    def stores_transposed(self) -> bool:
        return self.product.result_order != self.sides

    @cached_property
    def staged_bytes(self) -> int:
        """Of an element on its way out. It is rounded early only if nothing else is left to do."""
        can_pack = self.schedule.unit == "wgmma" or not self.stores_transposed
        final = self.schedule.splits == 1 and not self.has_epilogue
        return self.product.element_bytes if final and can_pack else 4

    @cached_property
    def staging_pitch(self) -> int:
        """In bytes: an odd multiple of what a warp writes to a line, so no banks conflict."""
        grain = 32 if self.staged_bytes == 4 and not self.stores_transposed else 16
        line = self.block[self.product.result_order[1]] * self.staged_bytes
        return (ceil_div(line, grain) | 1) * grain

    @cached_property
    def shared_bytes(self) -> int:
        """The result is staged where the panels were. Dynamic memory may start unaligned."""
        panels = sum(count * self.panel_bytes(side) for side, count in self.slots.items())
        staging = self.block[self.product.result_order[0]] * self.staging_pitch
        return max(panels, staging) + PANEL_ALIGNMENT

    def copies(self, side: str) -> int:
        """That a thread makes for one panel."""
        return ceil_div(self.lines[side] * LINE_THREADS, self.threads)

    @cached_property
    def registers(self) -> int:
        """An estimate of the fewest that a thread needs so as not to spill."""
        schedule, product = self.schedule, self.product
        sums = math.prod(schedule.block) // self.threads
        rows, columns = (size // count for size, count in zip(schedule.block, schedule.warps))
        fragments = rows // 4 + columns // 4
        if schedule.unit == "wgmma":
            fragments = rows if product.element_bytes == 4 else 0
        elif product.element_bytes == 4:
            # They are held before and after rounding.
            fragments = 2 * fragments + 16
        addresses = (2 if product.halo else 3) * self.copies(ROWS) * product.is_gathered
        return sums + fragments + addresses + self.copies(COLUMNS) + 24

    @property
    def resident_by_registers(self) -> int:
        warp = WARP * round_up(self.registers, _REGISTER_GRAIN)
        warps = _REGISTER_FILE // _SCHEDULERS // warp * _SCHEDULERS
        return (
            min(warps * WARP, _MOST_THREADS) // self.threads * (self.registers <= _MOST_REGISTERS)
        )

    def resident(self, target: GpuTarget) -> int:
        """The workgroups that one multiprocessor holds at a time. Zero if it cannot run."""
        memory = target.shared_memory_bytes + _RESERVED_BYTES
        return min(self.resident_by_registers, memory // (self.shared_bytes + _RESERVED_BYTES))

    @property
    def is_sound(self) -> bool:
        """Whether each of a halo's panels arrives within the steps that read the one before it."""
        product, schedule = self.product, self.schedule
        if not product.halo:
            return True
        return schedule.splits == 1 and all(
            self.steps(depth) == taps or taps >= self.ahead(self.steps(depth)) + schedule.overlap
            for depth, taps in zip(product.depths, product.halo_tap_counts)
        )


def gemm_on_unit(nest: Nest, unit: Unit) -> ImplicitGemm:
    return implicit_gemm(nest, rounds_columns=unit == "wgmma" and nest.dtype == F32)


def tiling_of(problem: GemmProblem, schedule: TensorCoreSchedule) -> Tiling:
    product = gemm_on_unit(nest_of(problem), schedule.unit).with_halo(schedule.halo)
    return Tiling(product, schedule, problem.term is not None)
