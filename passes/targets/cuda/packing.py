"""The kernel that packs an operand into the order, and the whole chunks, that cp.async needs.

A strided stem with few channels is padded only until each window starts on 16 bytes, and from
channels-first to a power of two. The taps of a row are then contiguous. Packing also rounds f32 to
TF32, since the truncation that tensor cores do would shrink every layer's result a little.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

from iree.compiler import ir

from stridewise.core.dtypes import I8
from stridewise.core.sizes import as_typical, is_static, symbols_in, typical
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, bounds, ceil_div, delinearize, round_up
from stridewise.passes.kernels.gemm.addressing import Linear
from stridewise.passes.targets.cuda.dimension import divide
from stridewise.passes.targets.cuda.operands import CHUNK_BYTES, Packing
from stridewise.passes.targets.cuda.ptx import PtxBuilder

THREADS, _WORD_BYTES, _SECTOR_BYTES = 256, 4, 32
_CHUNKS_FOR_A_THREAD, _MOST_STRETCH_BYTES = 4, 2**15

# Gives the source's element at an offset as it is stored, or zero where it is not valid.
_Reader = Callable[[Index, Condition], Value]


class Packer:
    """Emits a packing kernel, in which a thread gathers one chunk at a time.

    A *level* is the index of one run in the packed stack.
    """

    def __init__(self, packing: Packing, element_bytes: int) -> None:
        self.stack, self.run, self._where = packing.stack, packing.run, packing.source
        self._source_elements = packing.source_elements
        self._size, self._chunk = element_bytes, CHUNK_BYTES // element_bytes
        self._chunks = self.run.padded_run // self._chunk
        self._idle = 0
        if not self._stretch and len(self.run.run) > 1:
            # Where a run is pixels of a few planes, neighbouring threads take neighbouring pixels.
            *_, (pixels, _), (_, planes) = self.run.run.items()
            if self._where.offset.scales[pixels] == 1 and self._chunk % planes == 0:
                self._chunk = max(planes, _WORD_BYTES // element_bytes)
                # Some threads idle, so that the others start on a sector despite the padding.
                sector = _SECTOR_BYTES // element_bytes
                start = bounds(as_typical(self._where.offset.constant))[0]
                self._idle = start % sector * planes // self._chunk
                self._chunks = round_up(self._idle + self.run.padded_run // self._chunk, sector)

    @property
    def workgroups(self) -> int:
        """The number of workgroups in the launch."""
        if self._stretch:
            return ceil_div(self.stack.size, self._levels)
        return ceil_div(math.prod(self._scattered_work.values()), THREADS)

    def emit(self, b: PtxBuilder, *buffers: Buffer) -> None:
        """Emit the kernel, given the source buffer and the packed one."""
        (self._emit_stretch if self._stretch else self._emit_scattered)(b, *buffers)

    # Where consecutive runs come from one stretch of the source, it goes through shared memory.

    @property
    def _levels(self) -> int:
        """The number of runs that a workgroup packs."""
        return max(THREADS * _CHUNKS_FOR_A_THREAD // self._chunks, 1)

    @cached_property
    def _stretch(self) -> int | None:
        """The most chunks of the source that one workgroup's runs span.

        It is None unless the runs lie in order and close together.
        """
        scales, chunk = self._where.offset.scales, self._chunk
        if symbols_in((self._where, self.run)) or any(scales[axis] < 0 for axis in self.run.run):
            return None
        span = 1 + sum((extent - 1) * scales[axis] for axis, extent in self.run.run.items())
        period, behind, steepest = 1, 0, 0
        for axis, extent in reversed([each for each in self.stack.outer.items() if each[1] != 1]):
            if not is_static(period) or (step := scales[axis] - behind) < 0:
                return None
            span += ceil_div(self._levels - 1, period) * max(step - steepest, 0)
            period, behind = period * extent, behind + (extent - 1) * scales[axis]
            steepest = steepest or step
        chunks = ceil_div(span, chunk) + 1
        close = span <= 2 * self._levels * self.run.padded_run
        return chunks if close and chunks * CHUNK_BYTES <= _MOST_STRETCH_BYTES else None

    def _emit_stretch(self, b: PtxBuilder, source: Buffer, packed: Buffer) -> None:
        assert self._stretch
        size, chunk, offset = self._size, self._chunk, self._where.offset
        memory = b.shared_bytes((self._stretch + 1) * CHUNK_BYTES, CHUNK_BYTES)
        top = b.workgroup * self._levels
        start = b.max(offset.constant + self.stack.dot(top, offset.scales), 0) // chunk * chunk
        for first in range(0, self._stretch, THREADS):
            number = b.thread + first
            at = start + number * chunk
            nbytes = b.clamp((self._source_elements - at) * size, 0, CHUNK_BYTES)
            to, wanted = memory + number * CHUNK_BYTES, b.less(number, self._stretch)
            b.copy_part_async(to, b.locate(source, at), nbytes, wanted)
        b.commit_copies()
        b.await_copies(0)
        b.barrier()
        kind = ir.IntegerType.get_signless(8 * size)

        def read(at: Index, valid: Condition) -> Value:
            (value,) = b.load_shared(memory + b.choose(valid, at - start, 0) * size, 1, kind)
            return b.select(valid, value, b.splat(kind, 0))

        for turn in b.loop(ceil_div(self._levels * self._chunks, THREADS)):
            level, number = divide(b.thread + turn * THREADS, self._chunks)
            with b.when(b.all(b.less(level, self._levels), b.less(top + level, self.stack.size))):
                self._gather(b, read, packed, top + level, number * chunk)

    # Otherwise threads read the source itself.

    @cached_property
    def _scattered_work(self) -> dict[str, int]:
        """The shape of the grid of threads, the last axis fastest.

        Neighbouring threads follow the source's memory, but in pairs that write a whole sector.
        """
        scales, stack = as_typical(self._where.offset.scales), self.stack.outer
        nearest = min((abs(scales[a]) for a, n in self.run.run.items() if n != 1), default=math.inf)
        nearer = [n != 1 and abs(scales[axis]) < nearest for axis, n in stack.items()]
        if not any(nearer) or typical(self._chunks) < 4:
            return {"outer": self.stack.size, "pair": 1, "inner": 1, "chunk": self._chunks}
        inner = math.prod(list(stack.values())[nearer.index(True) :])
        pairs = ceil_div(self._chunks, 2)
        return {"outer": self.stack.size // inner, "pair": pairs, "inner": inner, "chunk": 2}

    def _emit_scattered(self, b: PtxBuilder, source: Buffer, packed: Buffer) -> None:
        work = self._scattered_work
        at = delinearize(b.workgroup * THREADS + b.thread, work)
        level = at["outer"] * work["inner"] + at["inner"]
        first = (at["pair"] * work["chunk"] + at["chunk"] - self._idle) * self._chunk

        def read(at: Index, valid: Condition) -> Value:
            return b.read_stored(source, at, valid)[0]

        with b.when(b.all(b.less(level, self.stack.size), b.within(first, self.run.padded_run))):
            self._gather(b, read, packed, level, b.max(first, 0) // self._chunk * self._chunk)

    def _gather(
        self, b: PtxBuilder, read: _Reader, packed: Buffer, level: Index, first: Index
    ) -> None:
        """Read the chunk that starts at element `first` of a run, and store it packed."""

        def dot(linear: Linear, index: Index) -> Index:
            outer = b.settled(self.stack.dot(level, linear.scales))
            return linear.constant + outer + self.run.dot(index, linear.scales)

        values = []
        for index in (first + lane for lane in range(self._chunk)):
            guards = (b.within(dot(guard, index), size) for guard, size in self._where.guards)
            valid = b.all(b.less(index, self.run.size), *guards)
            values.append(read(dot(self._where.offset, index), valid))
        if self._size == 4:
            words = list(map(b.to_tf32, values))
        elif self._size == 1:
            words = b.narrowed(values, I8)
        else:
            words = [b.paired(*pair) for pair in zip(values[::2], values[1::2])]
        b.store_global(b.locate(packed, level * self.run.padded_run + first), words, True)
