"""An operand's tiles in shared memory, and the copies that fill them.

A panel is a stack of 128-byte lines, in which line i keeps its 16-byte chunk j at j ^ (i % 8). A
line runs along whatever is contiguous in the tensor. Where that is the side, the panel is
*transposed*: a square of lines, one for each depth, for every line's width of the side.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iree.compiler.dialects import arith

from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.kernels.gemm.addressing import Phases, Position
from stridewise.passes.targets.cuda.dimension import Dimension, divide
from stridewise.passes.targets.cuda.implicit_gemm import LINE_BYTES
from stridewise.passes.targets.cuda.operands import CHUNK_BYTES
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.cuda.tiling import LINE_THREADS, SWIZZLE_LINES, Tiling
from stridewise.passes.targets.gpu.gemm_plan import DEPTH


@dataclass(frozen=True)
class _Half:
    """What one of an element's two dimensions adds to its offset and its guarded coordinates."""

    offset: Index
    coordinates: Sequence[Index]
    inside: Condition


@dataclass(frozen=True)
class _Copy:
    """A thread's chunk of every panel."""

    to: Index
    side: _Half
    depth: Index
    wanted: Condition


class SharedTiles:
    """The slots of one side, as a thread of one workgroup sees them."""

    def __init__(
        self,
        b: PtxBuilder,
        tiling: Tiling,
        side: str,
        start: Index,
        buffer: Buffer,
        phases: Phases,
        place: Position,
    ) -> None:
        product = tiling.product
        self._b, self._tiling, self._side, self._start, self._buffer = (
            b,
            tiling,
            side,
            start,
            buffer,
        )
        self._operand = operand = product.operands[side]
        self._where = operand.addressing(product.nest, phases)
        self._dimensions: Mapping[str, Dimension] = product.dimensions(phases)
        self._place = place
        self.transposed = operand.transposed
        # Those that change from step to step. The rest are settled for a copy before the loop.
        depth = set(self._dimensions[DEPTH].axes)
        if tiling.has_halo(side):
            depth -= set(product.halo_taps(phases).axes)
        self._moving = [bool(depth & set(guard.scales)) for guard, _ in self._where.guards]
        self._copies = list(map(self._copy, range(tiling.copies(side))))

    def slot(self, number: Index) -> Index:
        return self._start + number * self._tiling.panel_bytes(self._side)

    def chunk_at(self, line: Index, chunk: Index) -> Index:
        """The bytes from a panel's start."""
        turn = divide(line, SWIZZLE_LINES)[1]
        if self.transposed and self._tiling.product.element_bytes == 4:
            # ldmatrix cannot transpose words, so lanes read two chunks of each of four lines.
            turn = divide(line, 4)[1] * 2
        swizzled = self._b.apply(arith.xori, chunk, turn, 0, LINE_THREADS - 1)
        return line * LINE_BYTES + swizzled * CHUNK_BYTES

    def fill(self, slot: Index, depth: Index) -> None:
        """Starts the copies for the step that begins at `depth`."""
        for copy in self._copies:
            self._start_copy(copy, slot, depth)

    def _copy(self, number: int) -> _Copy:
        b, tiling, product = self._b, self._tiling, self._tiling.product
        first, chunk = divide(b.thread, LINE_THREADS)
        line = first + number * (tiling.threads // LINE_THREADS)
        position, depth = line, chunk * product.chunk
        wanted = b.less(line, tiling.lines[self._side])
        if self.transposed:
            square, depth = divide(line, product.line)
            position = square * product.line + chunk * product.chunk
            wanted = b.less(position, tiling.block[self._side])
        corner = self._place[self._side] * tiling.block[self._side]
        side = self._half(self._side, corner + position)
        offset = side.offset + self._where.offset.constant
        offset += self._place["g"] * self._where.offset.scales.get("g", 0)
        coordinates, inside = [], side.inside
        for at, (guard, size), moves in zip(side.coordinates, self._where.guards, self._moving):
            if moves:
                coordinates.append(at + guard.constant)
            else:
                inside = b.all(inside, b.within(at + guard.constant, size))
        if coordinates:
            # One test in the loop then stands for two.
            coordinates[0], inside = b.choose(inside, coordinates[0], b.far_outside), True
        half = _Half(b.settled(offset), list(map(b.settled, coordinates)), inside)
        return _Copy(b.settled(self.chunk_at(line, chunk)), half, depth, wanted)

    def _half(self, name: str, index: Index) -> _Half:
        dimension, where = self._dimensions[name], self._where
        padded = self._operand.packing is not None and self._operand.along == name
        return _Half(
            dimension.weigh(index, where.offset.scales),
            [dimension.weigh(index, guard.scales) for guard, _ in where.guards],
            dimension.contains(self._b, index, gaps=padded),
        )

    def _start_copy(self, copy: _Copy, slot: Index, first: Index) -> None:
        b, side = self._b, copy.side
        depth = self._half(DEPTH, first + copy.depth)
        moving = itertools.compress(zip(depth.coordinates, self._where.guards), self._moving)
        pairs = zip(side.coordinates, moving)
        guards = (b.within(at + b.settled(by), size) for at, (by, (_, size)) in pairs)
        valid = b.all(depth.inside, side.inside, *guards)
        source = b.locate(self._buffer, depth.offset, side.offset)
        to, window = b.settled(self.slot(slot)) + copy.to, self._dimensions[DEPTH]
        if self._operand.sliding and not self.transposed and window.padded_run != window.run_length:
            # Past its last tap lies the next pixel, which a weight of zero would not hide if NaN.
            left = window.run_length - divide(first + copy.depth, window.padded_run)[1]
            nbytes = b.min(left * self._tiling.product.element_bytes, CHUNK_BYTES)
            b.copy_part_async(to, source, b.choose(valid, nbytes, 0), copy.wanted)
        else:
            b.copy_async(to, source, valid, copy.wanted)
