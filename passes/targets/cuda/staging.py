"""Moves a block's accumulators to global memory by way of shared memory.

That rearranges them from the MMA's layout, so that a thread stores 16 bytes at a time and a warp
stores whole lines.
"""

from __future__ import annotations

from iree.compiler import ir

from stridewise.core.sizes import ends
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index, ceil_div
from stridewise.passes.kernels.gemm.addressing import Position
from stridewise.passes.targets.cuda.dimension import divide
from stridewise.passes.targets.cuda.mma import Accumulators, Mma
from stridewise.passes.targets.cuda.output import PartialSums, Result
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.cuda.tiling import Tiling

# This many stores issue all their loads first. An epilogue takes more registers, and more code.
_TOGETHER, _TOGETHER_WITH_EPILOGUE = 8, 2


def stage_accumulators(mma: Mma, acc: Accumulators, memory: Index) -> None:
    """Write the accumulators to shared memory, in the order of the result's layout."""
    b, tiling, lane = mma.b, mma.tiling, mma.lane
    size, transposed = tiling.staged_bytes, tiling.stores_transposed

    def at(row: Index, column: Index) -> Index:
        slow, fast = (column, row) if transposed else (row, column)
        return memory + slow * tiling.staging_pitch + fast * size

    quad, member = divide(lane, 4)
    matrix, line = divide(lane % 16, 8)
    for row, column, four in mma.pieces(acc):
        values = four if size == 4 else b.narrowed(four, mma.dtype)
        if size == 2 and tiling.schedule.unit == "wgmma":
            start = at(row + 8 * matrix, column) + line * tiling.staging_pitch
            b.store_matrices(start, values, transposed)
        elif transposed:
            for number, value in enumerate(values):
                lower, next_ = divmod(number, 2)
                b.store_shared(at(row + quad + 8 * lower, column + 2 * member + next_), [value])
        else:
            half = len(values) // 2
            for lower, pair in enumerate((values[:half], values[half:])):
                b.store_shared(at(row + quad + 8 * lower, column + 2 * member), pair)


def write_out(
    b: PtxBuilder, tiling: Tiling, memory: Index, place: Position, output: Result | PartialSums
) -> None:
    """Read the staged block back in vectors, and store it to `output`."""
    gemm, width = tiling.gemm, output.width
    slow, fast = gemm.result_order
    # Threads skip what a lone block has beyond the result, so that their stores stay neighbours.
    lines, length = (
        min(tiling.block[side], ends(gemm.sides[side].size)[1]) for side in (slow, fast)
    )
    top, left = (place[side] * tiling.block[side] for side in (slow, fast))
    across = ceil_div(length, width)
    turns = ceil_div(lines * across, tiling.threads)
    rounds = ceil_div(turns, _TOGETHER_WITH_EPILOGUE if tiling.epilogue else _TOGETHER)
    together = ceil_div(turns, rounds)
    sums = output.sums if isinstance(output, Result) else None
    for round_ in b.loop(rounds, carried=sums.carried if sums else None):
        pending = []
        for turn in range(together):
            number = b.thread + (round_ * together + turn) * tiling.threads
            line, vector = divide(number, across)
            site = output.site(top + line, left + vector * width, b.less(line, lines))
            start = memory + b.min(line, lines - 1) * tiling.staging_pitch
            values = _load(b, start + vector * width * tiling.staged_bytes, width, tiling)
            pending.append((site, values))
        for site, values in pending:
            if tiling.staged_bytes == 4:
                output.store(site, values)
            else:
                assert isinstance(output, Result)
                output.store_words(site, values)
    if sums:
        sums.write(memory, place)


def _load(b: PtxBuilder, at: Index, width: int, tiling: Tiling) -> list[Value]:
    """Load `width` staged elements, as sums or, if they are already narrowed, as words."""
    kind = b.f32 if tiling.gemm.nest.dtype.is_float else b.i32
    if tiling.staged_bytes == 4 and width == 8:
        # Eight lanes load together, and would meet in the banks if all began with their lower half.
        flip = b.thread // 4 % 2
        first, second = (b.load_shared(at + 16 * half, 4, kind) for half in (flip, 1 - flip))
        in_order = b.less(flip, 1)
        return [b.select(in_order, *pair) for pair in zip(first + second, second + first)]
    if tiling.staged_bytes == 4:
        return b.load_shared(at, width, kind)
    if width == 1:
        return b.load_shared(at, 1, ir.IntegerType.get_signless(16))
    return b.load_shared(at, width // 2, b.i32)
