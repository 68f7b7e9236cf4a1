"""How a workgroup's warps divide its block, and multiply one step's panels into their sums."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stridewise.core.dtypes import F32
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Index
from stridewise.passes.targets.cuda.dimension import divide
from stridewise.passes.targets.cuda.implicit_gemm import LINE_BYTES
from stridewise.passes.targets.cuda.ptx import PtxBuilder, SharedMatrix
from stridewise.passes.targets.cuda.shared_tiles import SharedTiles
from stridewise.passes.targets.cuda.tiling import WARP, Tiling

# One instruction's depth.
SLICE_BYTES = 32
# A warp's sums come in pieces of this size, of which each lane holds four: two neighbours in its
# row, lane / 4, and the two that are eight rows further down.
PIECE_ROWS, PIECE_COLUMNS, PIECE_SUMS = 16, 8, 4
WARPGROUP_ROWS, WARPGROUP_WARPS = 64, 4

# By their number, as a loop carries them.
Sums = dict[int, Value]


@dataclass(frozen=True)
class StageTile:
    """One step of one side. With a halo, the step's first row is `shift` lines down."""

    slots: SharedTiles
    start: Index
    shift: Index = 0

    def chunk_at(self, line: Index, chunk: Index) -> Index:
        return self.start + self.slots.chunk_at(line + self.shift, chunk)


class Mma(ABC):
    # The first row, and the first column, of each of this warp's pieces.
    rows: Sequence[Index]
    columns: Sequence[Index]

    def __init__(self, b: PtxBuilder, tiling: Tiling) -> None:
        self.b, self.tiling, self.dtype = b, tiling, tiling.product.nest.dtype
        self.warp = b.warp()
        self.lane = b.thread % WARP

    def zeros(self) -> Sums:
        count = len(self.rows) * len(self.columns) * PIECE_SUMS
        return dict.fromkeys(range(count), self.b.constant(0))

    def pieces(self, sums: Sums) -> Iterator[tuple[Index, Index, list[Value]]]:
        for number, (row, column) in enumerate(itertools.product(self.rows, self.columns)):
            yield row, column, [sums[number * PIECE_SUMS + at] for at in range(PIECE_SUMS)]

    @abstractmethod
    def publish(self) -> None:
        """Between this thread's wait for its copies, and the barrier."""

    @abstractmethod
    def multiply(
        self, sums: Sums, panels: Sequence[StageTile], slices: int, meanwhile: Callable[[], None]
    ) -> None:
        """`meanwhile` emits the work that can hide behind the products."""

    @abstractmethod
    def finish(self, sums: Sums) -> None: ...

    def fragments(self, panel: StageTile, first: Index, depth: int, along_n: bool) -> list[Value]:
        """Sixteen positions of a side, over the slice `depth`, as four words.

        M takes both halves of the positions for each half of the depth, and N the other way round.
        """
        b, product = self.b, self.tiling.product
        if panel.slots.transposed and product.element_bytes == 4:
            halves = [(i // 2, i % 2) if along_n else (i % 2, i // 2) for i in range(4)]
            words = [self._word(panel, first + 8 * up, 8 * depth + 4 * on) for up, on in halves]
        else:
            quarter, within = divide(self.lane, 8)
            slow, fast = divide(quarter, 2)
            upper, deeper = (slow, fast) if along_n else (fast, slow)
            line, chunk = first + 8 * upper + within, 2 * depth + deeper
            if panel.slots.transposed:
                square, position = divide(first + 8 * upper, product.line)
                line, chunk = square * product.line + 8 * chunk + within, position // 8
            words = b.load_matrices(panel.chunk_at(line, chunk), 4, panel.slots.transposed)
        return list(map(b.to_tf32, words)) if product.element_bytes == 4 else words

    def _word(self, panel: StageTile, first: Index, depth: int) -> Value:
        width = self.tiling.product.line
        offset, deeper = divide(self.lane, 4)
        square, position = divide(first + offset, width)
        chunk, word = divide(position, 4)
        at = panel.chunk_at(square * width + depth + deeper, chunk) + 4 * word
        return self.b.load_shared(at, 1, self.b.i32)[0]


class WarpMma(Mma):
    """mma.sync: each warp loads the fragments for its own rectangle of the block."""

    def __init__(self, b: PtxBuilder, tiling: Tiling) -> None:
        super().__init__(b, tiling)
        block, warps = tiling.schedule.block, tiling.schedule.warps
        height, width = (size // count for size, count in zip(block, warps))
        down, across = divide(self.warp, warps[1])
        self.rows = [down * height + row for row in range(0, height, PIECE_ROWS)]
        self.columns = [across * width + column for column in range(0, width, PIECE_COLUMNS)]

    def publish(self) -> None:
        """The barrier is enough."""

    def multiply(
        self, sums: Sums, panels: Sequence[StageTile], slices: int, meanwhile: Callable[[], None]
    ) -> None:
        for depth in range(slices):
            firsts = [self.fragments(panels[0], row, depth, along_n=False) for row in self.rows]
            pairs = [self.fragments(panels[1], at, depth, along_n=True) for at in self.columns[::2]]
            seconds = [pair[half : half + 2] for pair in pairs for half in (0, 2)]
            if not depth:
                meanwhile()
            for number, (first, second) in enumerate(itertools.product(firsts, seconds)):
                own = range(number * PIECE_SUMS, (number + 1) * PIECE_SUMS)
                totals = self.b.mma([sums[at] for at in own], self.dtype, first, second)
                sums.update(zip(own, totals))

    def finish(self, sums: Sums) -> None:
        """Nothing is in flight."""


class WarpgroupMma(Mma):
    """wgmma: four warps multiply 64 rows by all columns, straight from shared memory."""

    def __init__(self, b: PtxBuilder, tiling: Tiling) -> None:
        super().__init__(b, tiling)
        (rows, columns), warps = tiling.schedule.block, tiling.schedule.warps[0]
        height = rows * WARPGROUP_WARPS // warps
        group, member = divide(self.warp, WARPGROUP_WARPS)
        self._corners = [group * height + row for row in range(0, height, WARPGROUP_ROWS)]
        self.rows = [corner + member * PIECE_ROWS for corner in self._corners]
        self.columns = range(0, columns, PIECE_COLUMNS)

    def publish(self) -> None:
        self.b.show_to_wgmma()

    def multiply(
        self, sums: Sums, panels: Sequence[StageTile], slices: int, meanwhile: Callable[[], None]
    ) -> None:
        b, count = self.b, len(sums) // len(self.rows)
        parts = list(itertools.product(range(slices), range(len(self.rows))))
        firsts = [self._first(panels[0], part, depth) for depth, part in parts]
        sums.update(enumerate(b.begin_wgmma([*sums.values()])))
        for (depth, part), first in zip(parts, firsts):
            own = range(part * count, (part + 1) * count)
            second = self._matrix(panels[1], 0, depth)
            sums.update(zip(own, b.wgmma([sums[at] for at in own], self.dtype, first, second)))
        b.commit_wgmma()
        meanwhile()
        sums.update(enumerate(b.await_wgmma(int(self.tiling.schedule.overlap), [*sums.values()])))

    def finish(self, sums: Sums) -> None:
        if self.tiling.schedule.overlap:
            sums.update(enumerate(self.b.await_wgmma(0, [*sums.values()])))

    def _first(self, panel: StageTile, part: int, depth: int) -> SharedMatrix | list[Value]:
        if self.dtype == F32:
            # Through registers, it can be rounded, and may be transposed.
            return self.fragments(panel, self.rows[part], depth, along_n=False)
        return self._matrix(panel, self._corners[part], depth)

    def _matrix(self, panel: StageTile, first: Index, depth: int) -> SharedMatrix:
        """The hardware undoes the swizzle by the address, so a matrix may start at any line."""
        product, transposed = self.tiling.product, panel.slots.transposed
        slice_lines = SLICE_BYTES // product.element_bytes
        deeper = depth * (slice_lines * LINE_BYTES if transposed else SLICE_BYTES)
        start = panel.start + (first + panel.shift) * LINE_BYTES + deeper
        return SharedMatrix(start, transposed, product.line * LINE_BYTES)


def mma_of(b: PtxBuilder, tiling: Tiling) -> Mma:
    return (WarpgroupMma if tiling.schedule.unit == "wgmma" else WarpMma)(b, tiling)
