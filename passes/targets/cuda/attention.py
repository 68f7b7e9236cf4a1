"""Attention on NVIDIA's tensor cores, with cp.async, ldmatrix and mma.sync."""

import math
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.core.dtypes import DType
from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.gpu.attention import GpuAttention
from stridewise.passes.targets.gpu.attention_warps import VECTOR, Rows, SharedRows, Warp, pitch_for
from stridewise.passes.targets.gpu.matrix_units import MatrixUnit

_ELEMENT_BYTES = 2
# A 16x16 block takes two m16n8 MMAs. These are a lane's accumulators for each, in mma.sync's order.
_MMA_ACCUMULATORS = ((0, 1, 4, 5), (2, 3, 6, 7))


class _PtxWarp(Warp):
    """A warp that double-buffers with cp.async. A tile's `memory` is its shared-memory address."""

    b: PtxBuilder
    builder, stages, partners = PtxBuilder, 2, (1, 2)

    def __init__(self, b: Any, unit: MatrixUnit, dtype: DType, threads: int) -> None:
        super().__init__(b, unit, dtype, threads)
        self.own = unit.held(0, self.lane)
        self.other = [half + at for half in (0, 8) for at in unit.held(1, self.lane)]

    def allocate(self, rows: int, head_dim: int) -> SharedRows:
        nbytes = (rows * pitch_for(head_dim) + VECTOR) * _ELEMENT_BYTES
        return SharedRows(self.b.shared_bytes(nbytes, VECTOR * _ELEMENT_BYTES), pitch_for(head_dim))

    def put(self, tile: SharedRows, to: Index, source: Rows, at: Index, valid: Condition) -> None:
        b, place = self.b, tile.memory + to * _ELEMENT_BYTES
        if source.vectors:
            b.copy_async(place, b.locate(source.buffer, at), valid, True)
        else:
            (raw,) = b.read_stored(source.buffer, at, valid)
            b.store_shared(place, [Value(arith.bitcast(ir.IntegerType.get_signless(16), raw))])

    def await_tiles(self) -> None:
        self.b.commit_copies()
        self.b.await_copies(0)
        super().await_tiles()

    def operand(self, tile: SharedRows, row: Index, column: int, role: str) -> list[Value]:
        down, on = self.lane % 16, self.lane // 16 * 8
        if role == "other":
            down, on = self.lane // 16 * 8 + self.lane % 8, self.lane // 8 % 2 * 8
        at = tile.memory + ((row + down) * tile.pitch + column + on) * _ELEMENT_BYTES
        return self.b.load_matrices(at, 4, role == "across")

    def multiply(self, own: list[Value], other: list[Value], acc: list[Value]) -> list[Value]:
        totals: dict[int, Value] = {}
        for places, second in zip(_MMA_ACCUMULATORS, (other[:2], other[2:])):
            totals |= zip(
                places, self.b.mma([acc[at] for at in places], [self.dtype] * 2, own, second)
            )
        return [totals[at] for at in range(len(acc))]

    def as_operand(self, acc: list[Value]) -> list[Value]:
        return self.b.narrowed([acc[at] for half in _MMA_ACCUMULATORS for at in half], self.dtype)

    def exchange(self, value: Value, apart: int) -> Value:
        return self.b.exchange(value, apart)

    def exp(self, value: Value) -> Value:
        power = self.b.mul(value, self.b.constant(1 / math.log(2)))
        return self.b.asm("ex2.approx.ftz.f32 $0, $1;", [power], [self.b.f32], pure=True)[0]


class TensorCoreAttention(GpuAttention):
    """Generates the attention kernels with inline PTX."""

    warp, most_values, widest_load = _PtxWarp, 144, 1
