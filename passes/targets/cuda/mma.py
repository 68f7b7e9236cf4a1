"""The MMAs of the main loop: how warps divide a block and multiply one stage's tiles."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stridewise.core.dtypes import F32, FP8_TYPES
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index
from stridewise.passes.targets.cuda.dimension import divide
from stridewise.passes.targets.cuda.implicit_gemm import LINE_BYTES
from stridewise.passes.targets.cuda.ptx import PtxBuilder, SharedMatrix
from stridewise.passes.targets.cuda.shared_tiles import SharedTiles
from stridewise.passes.targets.cuda.tiling import WARP, Tiling
from stridewise.passes.targets.gpu.gemm_plan import SIDES

# A slice is the K extent of one instruction.
SLICE_BYTES = 32
# A warp's accumulators come in 16x8 pieces, of which each lane holds four: two neighbours in row
# lane / 4, and the two that are eight rows further down.
PIECE_ROWS, PIECE_COLUMNS, PIECE_VALUES = 16, 8, 4
WARPGROUP_ROWS, WARPGROUP_WARPS = 64, 4

# A thread's accumulators, keyed by their number so that a loop can carry them.
Accumulators = dict[int, Value]


@dataclass(frozen=True)
class StageTile:
    """One operand's tile for one K step. With a halo, its first row is `shift` lines down."""

    ring: SharedTiles
    start: Index
    shift: Index = 0

    def chunk_at(self, line: Index, chunk: Index) -> Index:
        """Return the shared-memory address of a 16-byte chunk, after swizzling."""
        return self.start + self.ring.chunk_at(line + self.shift, chunk)


class Mma(ABC):
    """One warp's part of the block, and the instructions with which it multiplies."""

    # The first row, and the first column, of each of this warp's pieces.
    rows: Sequence[Index]
    columns: Sequence[Index]

    def __init__(self, b: PtxBuilder, tiling: Tiling) -> None:
        self.b, self.tiling, self.dtype = b, tiling, tiling.gemm.nest.dtype
        nest = tiling.gemm.nest
        by_side = dict(zip(SIDES, (nest.dtypes[tensor.kind] for tensor in nest.operands)))
        # The dtypes of the instruction's A and B, which as bytes may differ in their sign.
        self.dtypes = [by_side[side] for side in tiling.sides]
        self.warp = b.warp()
        self.lane = b.thread % WARP

    def zeros(self) -> Accumulators:
        """Return the accumulators before the first K step."""
        count = len(self.rows) * len(self.columns) * PIECE_VALUES
        return dict.fromkeys(range(count), self.b.zero(self.dtype.accumulator))

    def pieces(self, acc: Accumulators) -> Iterator[tuple[Index, Index, list[Value]]]:
        """Yield each 16x8 piece's first row and column, and this lane's four accumulators in it."""
        for number, (row, column) in enumerate(itertools.product(self.rows, self.columns)):
            yield row, column, [acc[number * PIECE_VALUES + at] for at in range(PIECE_VALUES)]

    @abstractmethod
    def publish(self) -> None:
        """Emit any fence that belongs between this thread's wait for its copies and the barrier."""

    @abstractmethod
    def multiply(
        self,
        acc: Accumulators,
        tiles: Sequence[StageTile],
        slices: int,
        meanwhile: Callable[[], None],
    ) -> None:
        """Multiply the first `slices` slices of one stage's tiles into `acc`, in place.

        `meanwhile` emits the work that can hide behind the MMAs.
        """

    @abstractmethod
    def finish(self, acc: Accumulators) -> None:
        """Wait for any MMAs that are still in flight after the last K step."""

    def fragments(self, tile: StageTile, first: Index, k_slice: int, along_n: bool) -> list[Value]:
        """Load 16 positions of a side, over one slice of K, as four words in each lane.

        For M the two halves of the positions vary fastest, and for N the two halves of the slice.
        """
        b, gemm = self.b, self.tiling.gemm
        if tile.ring.transposed and gemm.element_bytes == 4:
            halves = [(i // 2, i % 2) if along_n else (i % 2, i // 2) for i in range(4)]
            words = [self._word(tile, first + 8 * up, 8 * k_slice + 4 * on) for up, on in halves]
        else:
            quarter, within = divide(self.lane, 8)
            slow, fast = divide(quarter, 2)
            upper, along_k = (slow, fast) if along_n else (fast, slow)
            line, chunk = first + 8 * upper + within, 2 * k_slice + along_k
            if tile.ring.transposed:
                square, position = divide(first + 8 * upper, gemm.line)
                line, chunk = square * gemm.line + 8 * chunk + within, position // 8
            words = b.load_matrices(tile.chunk_at(line, chunk), 4, tile.ring.transposed)
        return list(map(b.to_tf32, words)) if gemm.element_bytes == 4 else words

    def _word(self, tile: StageTile, first: Index, k: int) -> Value:
        """Load this lane's TF32 element of a transposed tile, which ldmatrix cannot transpose."""
        width = self.tiling.gemm.line
        offset, along_k = divide(self.lane, 4)
        square, position = divide(first + offset, width)
        chunk, word = divide(position, 4)
        at = tile.chunk_at(square * width + k + along_k, chunk) + 4 * word
        return self.b.load_shared(at, 1, self.b.i32)[0]


class WarpMma(Mma):
    """Multiplies with mma.sync. Each warp loads the fragments for its rectangle of the block."""

    def __init__(self, b: PtxBuilder, tiling: Tiling) -> None:
        super().__init__(b, tiling)
        block, warps = tiling.schedule.block, tiling.schedule.warps
        height, width = (size // count for size, count in zip(block, warps))
        down, across = divide(self.warp, warps[1])
        self.rows = [down * height + row for row in range(0, height, PIECE_ROWS)]
        self.columns = [across * width + column for column in range(0, width, PIECE_COLUMNS)]

    def publish(self) -> None:
        """Emit nothing, since the barrier is enough for mma.sync."""

    def multiply(
        self,
        acc: Accumulators,
        tiles: Sequence[StageTile],
        slices: int,
        meanwhile: Callable[[], None],
    ) -> None:
        for k_slice in range(slices):
            firsts = [self.fragments(tiles[0], row, k_slice, along_n=False) for row in self.rows]
            starts = self.columns[::2]
            pairs = [self.fragments(tiles[1], at, k_slice, along_n=True) for at in starts]
            seconds = [pair[half : half + 2] for pair in pairs for half in (0, 2)]
            if not k_slice:
                meanwhile()
            for number, (first, second) in enumerate(itertools.product(firsts, seconds)):
                own = range(number * PIECE_VALUES, (number + 1) * PIECE_VALUES)
                acc.update(zip(own, self._added([acc[at] for at in own], first, second)))

    def _added(
        self, acc: list[Value], first: Sequence[Value], second: Sequence[Value]
    ) -> list[Value]:
        if self.dtype not in FP8_TYPES:
            return self.b.mma(acc, self.dtypes, first, second)
        # Tensor cores keep only about 14 bits of a sum of fp8's products, so each starts from zero.
        products = self.b.mma([self.b.constant(0)] * len(acc), self.dtypes, first, second)
        return list(map(self.b.add, acc, products))

    def finish(self, acc: Accumulators) -> None:
        """Emit nothing, since mma.sync is synchronous."""


class WarpgroupMma(Mma):
    """Multiplies with wgmma: four warps take 64 whole rows, straight from shared memory."""

    def __init__(self, b: PtxBuilder, tiling: Tiling) -> None:
        super().__init__(b, tiling)
        (rows, columns), warps = tiling.schedule.block, tiling.schedule.warps[0]
        height = rows * WARPGROUP_WARPS // warps
        group, member = divide(self.warp, WARPGROUP_WARPS)
        self._corners = [group * height + row for row in range(0, height, WARPGROUP_ROWS)]
        self.rows = [corner + member * PIECE_ROWS for corner in self._corners]
        self.columns = range(0, columns, PIECE_COLUMNS)

    def publish(self) -> None:
        self.b.fence_async_proxy()

    def multiply(
        self,
        acc: Accumulators,
        tiles: Sequence[StageTile],
        slices: int,
        meanwhile: Callable[[], None],
    ) -> None:
        b, count = self.b, len(acc) // len(self.rows)
        parts = list(itertools.product(range(slices), range(len(self.rows))))
        firsts = [self._operand_a(tiles[0], part, k_slice) for k_slice, part in parts]
        acc.update(enumerate(b.begin_wgmma([*acc.values()])))
        for (k_slice, part), first in zip(parts, firsts):
            own = range(part * count, (part + 1) * count)
            second = self._matrix(tiles[1], 0, k_slice)
            acc.update(zip(own, b.wgmma([acc[at] for at in own], self.dtypes, first, second)))
        b.commit_wgmma()
        meanwhile()
        acc.update(enumerate(b.await_wgmma(int(self.tiling.schedule.overlap), [*acc.values()])))

    def finish(self, acc: Accumulators) -> None:
        if self.tiling.schedule.overlap:
            acc.update(enumerate(self.b.await_wgmma(0, [*acc.values()])))

    def _operand_a(self, tile: StageTile, part: int, k_slice: int) -> SharedMatrix | list[Value]:
        if self.dtype == F32:
            # In registers, TF32 can be rounded and may be transposed.
            return self.fragments(tile, self.rows[part], k_slice, along_n=False)
        return self._matrix(tile, self._corners[part], k_slice)

    def _matrix(self, tile: StageTile, first: Index, k_slice: int) -> SharedMatrix:
        """Return the shared-memory operand for one slice of K, from position `first` on.

        The hardware undoes the swizzle by the address, so a matrix may start at any line.
        """
        gemm, transposed = self.tiling.gemm, tile.ring.transposed
        slice_lines = SLICE_BYTES // gemm.element_bytes
        along_k = k_slice * (slice_lines * LINE_BYTES if transposed else SLICE_BYTES)
        start = tile.start + (first + tile.shift) * LINE_BYTES + along_k
        return SharedMatrix(start, transposed, gemm.line * LINE_BYTES)


def mma_of(b: PtxBuilder, tiling: Tiling) -> Mma:
    """Return the `Mma` for the schedule's instruction."""
    return (WarpgroupMma if tiling.schedule.unit == "wgmma" else WarpMma)(b, tiling)
