"""Recomputes, without Winograd, the results that came out as NaN or infinity.

Winograd's algorithm mixes the inputs of a tile, so a NaN or a large value reaches results whose
windows do not hold it. `magnitudes.py` turns the poorly rounded ones into NaNs beforehand.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, delinearize
from stridewise.passes.kernels.gemm.nest import Nest
from stridewise.passes.targets.cpu.block_gemm import Destination, multiply_block
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.copying import is_finite
from stridewise.passes.targets.cpu.plan import Plan
from stridewise.passes.targets.cpu.schedule import CpuSchedule
from stridewise.passes.targets.cpu.staging import Block, Stager, in_place_with_edges
from stridewise.passes.targets.cpu.view import NO_EPILOGUE, View

# Every Winograd kernel holds this code, so its register tile is small, and quick to compile.
_ROWS = 4


class Redo:
    """Emits the plain convolution on the blocks of a `winograd` plan.

    `plain` is the plan's nest without Winograd.
    """

    def __init__(
        self,
        b: CpuBuilder,
        winograd: Plan,
        plain: Nest,
        schedule: CpuSchedule,
        operands: Sequence[Buffer],
    ) -> None:
        def in_positions(sizes: Mapping[str, int]) -> dict[str, int]:
            tiles = {a: winograd.nest.winograd * plain.phases[a][0].spacing for a in transformed}
            return {axis: n * tiles.get(axis, 1) for axis, n in sizes.items()}

        lane, transformed = winograd.lane, winograd.nest.transformed
        plan = Plan(plain, lane, b.lanes, b.lanes, in_positions(winograd.block))
        self._b, self._operands, self._chunk_counts = b, operands, winograd.chunk_counts
        self._plan = plan = replace(plan, steps=in_positions(winograd.steps))
        rows = ("k" if lane == "c" else "c") if plain.computes_filter else [*plain.phases][-1]
        tile = {lane: b.lanes, rows: _ROWS}
        self._schedule = replace(schedule, tile=tile, unroll={}, prefetch=False)
        # Padding is zeros, which make a NaN of an infinity. An input gradient has no padding.
        is_padded = all(phases[0].tap_step > 0 for phases in plain.phases.values())
        self._staged = [
            tensor
            for tensor in plain.operands
            if lane in tensor.axes or (is_padded and plan.overhanging(tensor))
        ]
        self._stager = Stager(b, plan, [*self._staged, plain.result], [])

    def where_not_finite(
        self,
        staged: View,
        extents: Mapping[str, Index],
        numbers: Mapping[str, Index],
        chunks: tuple[Index, Index],
    ) -> None:
        """Recompute the elements of one result block that are not finite.

        `chunks` is the half-open range of chunks that the block accumulates. The finite elements
        stay as they are, so that a NaN does not change even their rounding.
        """
        b, plan = self._b, self._plan
        redone = self._stager.place_of(plan.nest.result)
        with b.when(b.negated(is_finite(b, staged, extents))):
            for chunk in b.loop(*chunks):
                block = Block.at(b, plan, {**numbers, **delinearize(chunk, self._chunk_counts)})
                to = Destination(redone, b.less(chunks[0], chunk), False, NO_EPILOGUE, staged)
                multiply_block(b, plan, self._schedule, self._read(block), to, block.extents, [])
            vectors = (extents[plan.lane] + b.lanes - 1) // b.lanes
            for at in b.loops({**extents, plan.lane: vectors}):
                at[plan.lane] *= b.lanes
                old, new = (view.at(at).load(b, plan.lane, b.lanes) for view in (staged, redone))
                value = b.select(b.below(b.abs(old), b.like(old, math.inf)), old, new)
                staged.at(at).store(b, value, plan.lane, b.lanes)

    def _read(self, block: Block) -> list[View]:
        views = []
        for tensor, buffer in zip(self._plan.nest.operands, self._operands):
            if tensor in self._staged:
                views.append(self._stager.place_of(tensor))
                self._stager.read(tensor, buffer, block, views[-1])
            else:
                views.append(in_place_with_edges(self._plan, tensor, buffer, block))
        return views
