"""An operand's tiles in shared memory, and the cp.async copies that fill them.

A tile is a stack of 128-byte lines under the 128-byte swizzle: line i keeps its 16-byte chunk j at
j ^ (i % 8). A line runs along whatever is contiguous in the tensor. Where that is the side rather
than K, the tile is *transposed*. It then consists of *squares*: each covers one line's width of the
side, and has a line for each K index.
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
from stridewise.passes.targets.gpu.gemm_plan import K


@dataclass(frozen=True)
class _AddressPart:
    """What one of an element's two GEMM dimensions adds to its offset and checked coordinates."""

    offset: Index
    coordinates: Sequence[Index]
    inside: Condition


@dataclass(frozen=True)
class _Copy:
    """One chunk that a thread copies in every K step, with the parts that do not depend on K."""

    to: Index
    side: _AddressPart
    k: Index
    wanted: Condition


def swizzled(b: PtxBuilder, line: Index, chunk: Index, period: int = SWIZZLE_LINES) -> Index:
    """Return a chunk's offset in a tile, in bytes, if the swizzle repeats after `period` lines."""
    turn = divide(line, period)[1] * (SWIZZLE_LINES // period)
    return line * LINE_BYTES + b.apply(arith.xori, chunk, turn, 0, LINE_THREADS - 1) * CHUNK_BYTES


class SharedTiles:
    """The ring of stages of one operand, as a thread of one workgroup sees it."""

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
        gemm = tiling.gemm
        self._b, self._tiling, self._side = b, tiling, side
        self._start, self._buffer, self._place = start, buffer, place
        self._operand = operand = gemm.operands[side]
        self._where = operand.addressing(gemm.nest, phases)
        self._dimensions: Mapping[str, Dimension] = gemm.dimensions(phases)
        self.transposed = operand.transposed
        # Only bounds checks that depend on K stay in the loop. The rest are made once, before it.
        k_axes = set(self._dimensions[K].axes)
        if tiling.has_halo(side):
            k_axes -= set(gemm.halo_taps(phases).axes)
        self._moving = [bool(k_axes & set(guard.scales)) for guard, _ in self._where.guards]
        self._copies = list(map(self._copy, range(tiling.copies(side))))

    def start_of(self, stage: Index) -> Index:
        """Return the shared-memory address of a stage's tile."""
        return self._start + stage * self._tiling.tile_bytes(self._side)

    def chunk_at(self, line: Index, chunk: Index) -> Index:
        """Return a chunk's swizzled offset from the start of a tile, in bytes."""
        # ldmatrix cannot transpose words, so lanes then read two chunks of each of four lines.
        is_of_words = self.transposed and self._tiling.gemm.element_bytes == 4
        return swizzled(self._b, line, chunk, SWIZZLE_LINES // (1 + is_of_words))

    def fill(self, stage: Index, k: Index) -> None:
        """Start the copies into `stage` for the step that begins at index `k` of K."""
        for copy in self._copies:
            self._start_copy(copy, stage, k)

    def _copy(self, number: int) -> _Copy:
        """Emit, ahead of the main loop, the addressing of this thread's copy `number`."""
        b, tiling, gemm = self._b, self._tiling, self._tiling.gemm
        first, chunk = divide(b.thread, LINE_THREADS)
        line = first + number * (tiling.threads // LINE_THREADS)
        position, k = line, chunk * gemm.chunk
        wanted = b.less(line, tiling.lines[self._side])
        if self.transposed:
            square, k = divide(line, gemm.line)
            position = square * gemm.line + chunk * gemm.chunk
            wanted = b.less(position, tiling.block[self._side])
        corner = self._place[self._side] * tiling.block[self._side]
        side = self._address_part(self._side, corner + position)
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
        part = _AddressPart(b.settled(offset), list(map(b.settled, coordinates)), inside)
        return _Copy(b.settled(self.chunk_at(line, chunk)), part, k, wanted)

    def _address_part(self, name: str, index: Index) -> _AddressPart:
        dimension, where = self._dimensions[name], self._where
        padded = self._operand.packing is not None and self._operand.along == name
        return _AddressPart(
            dimension.dot(index, where.offset.scales),
            [dimension.dot(index, guard.scales) for guard, _ in where.guards],
            dimension.contains(self._b, index, gaps=padded),
        )

    def _start_copy(self, copy: _Copy, stage: Index, first: Index) -> None:
        b, side = self._b, copy.side
        along_k = self._address_part(K, first + copy.k)
        moving = itertools.compress(zip(along_k.coordinates, self._where.guards), self._moving)
        pairs = zip(side.coordinates, moving)
        guards = (b.within(at + b.settled(by), size) for at, (by, (_, size)) in pairs)
        valid = b.all(along_k.inside, side.inside, *guards)
        source = b.locate(self._buffer, along_k.offset, side.offset)
        to, window = b.settled(self.start_of(stage)) + copy.to, self._dimensions[K]
        if self._operand.sliding and not self.transposed and window.padded_run != window.run_length:
            # Past its last tap lies the next pixel, which a weight of zero would not hide if NaN.
            left = window.run_length - divide(first + copy.k, window.padded_run)[1]
            nbytes = b.min(left * self._tiling.gemm.element_bytes, CHUNK_BYTES)
            b.copy_part_async(to, source, b.choose(valid, nbytes, 0), copy.wanted)
        else:
            b.copy_async(to, source, valid, copy.wanted)
