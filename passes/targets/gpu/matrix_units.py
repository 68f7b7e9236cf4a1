"""The MMA instruction of each GPU, and which lane of a subgroup holds which element.

Each instruction computes C += A B, with A and B in f16 or bf16 and C in f32. Cooperative
matrices also take bytes, with C in i32. Side 0 is the operand A and the rows of C; side 1 is the
operand B and the columns of C.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu, vector

from stridewise.core.dtypes import F16, F32, I8, I32, U8, DType
from stridewise.core.targets import (
    BYTE_SHAPES,
    COOPERATIVE_SHAPES,
    UNSIGNED_MATRICES,
    GpuTarget,
    cooperative_feature,
)
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index
from stridewise.passes.kernels.gemm.nest import Nest
from stridewise.passes.targets.gpu.builder import GpuBuilder

MMA_K = 16


class MatrixUnit(ABC):
    """One MMA instruction, with the register layouts of its operands and its accumulators."""

    name: str
    # The size of the subgroup, and the instruction's M and N.
    lanes: int
    sides: tuple[int, int]
    depth = MMA_K
    # The side along which a lane's accumulators are adjacent, and how many are adjacent.
    run_side: int
    run: int

    @abstractmethod
    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        """Return the (position, k) of each element that `lane` passes, in register order."""

    @abstractmethod
    def held(self, side: int, lane: Index) -> list[Index]:
        """Return the rows (side 0) or the columns (side 1) at which `lane` holds accumulators.

        It holds one for each of its rows with each of its columns, in row-major order.
        """

    @abstractmethod
    def multiply(
        self, b: GpuBuilder, first: Sequence[Value], second: Sequence[Value], acc: Sequence[Value]
    ) -> list[Value]:
        """Emit one MMA and return the new accumulators. The operands are in their storage type."""

    def exchange(self, b: GpuBuilder, value: Value, apart: int) -> Value:
        """Return `value` from the lane whose number is this lane's XOR `apart`."""
        return b.shuffled(value, apart, self.lanes)


class MmaSync(MatrixUnit):
    """NVIDIA's mma.sync.m16n8k16, from sm_80 on."""

    name, lanes, sides, run_side, run = "mma.sync", 32, (16, 8), 1, 2

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        positions = range(0, self.sides[side], 8)
        return [
            (lane // 4 + position, lane % 4 * 2 + k + element)
            for k in (0, 8)
            for position in positions
            for element in (0, 1)
        ]

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 4 * 2, lane % 4 * 2 + 1] if side else [lane // 4, lane // 4 + 8]

    def multiply(
        self, b: GpuBuilder, first: Sequence[Value], second: Sequence[Value], acc: Sequence[Value]
    ) -> list[Value]:
        operands = [_register(values, [len(values) // 2, 2]) for values in (first, second, acc)]
        shape = {"mmaShape": ir.Attribute.parse(f"[16, 8, {MMA_K}]")}
        result = ir.Operation.create("nvgpu.mma.sync", [operands[2].type], operands, shape).result
        return [Value(vector.extract(result, [], [i // 2, i % 2])) for i in range(len(acc))]


class Mfma(MatrixUnit):
    """AMD CDNA's v_mfma_f32_16x16x16."""

    name, lanes, sides, run_side, run = "mfma", 64, (16, 16), 0, 4

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        return [(lane % 16, lane // 16 * 4 + element) for element in range(4)]

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 16] if side else [lane // 16 * 4 + element for element in range(4)]

    def multiply(
        self, b: GpuBuilder, first: Sequence[Value], second: Sequence[Value], acc: Sequence[Value]
    ) -> list[Value]:
        operands = [_register(values, [len(values)]) for values in (first, second, acc)]
        shape = dict.fromkeys("mnk", ir.Attribute.parse("16 : i32"))
        op = ir.Operation.create(f"amdgpu.{self.name[:4]}", [operands[2].type], operands, shape)
        return [b.lane(Value(op.result), number) for number in range(len(acc))]


class Wmma(Mfma):
    """AMD RDNA 3's v_wmma_f32_16x16x16. Both halves of a subgroup pass the same operands."""

    name, lanes, run = "wmma", 32, 1

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        return [(lane % 16, k) for k in range(MMA_K)]

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 16] if side else [lane // 16 + row for row in range(0, 16, 2)]


class Wmma12(Mfma):
    """AMD RDNA 4's v_wmma_f32_16x16x16. Each half of a subgroup passes half of K."""

    name, lanes, run = "wmma12", 32, 4

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        return [(lane % 16, lane // 16 * 8 + element) for element in range(8)]

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 16] if side else [lane // 16 * 8 + element for element in range(8)]


class Cooperative(MatrixUnit):
    """Vulkan's cooperative matrices, whose register layout is opaque.

    A block is therefore one value. It is loaded from shared memory, and stored there again for the
    lanes to read.
    """

    run_side = 1

    def __init__(self, feature: str, lanes: int) -> None:
        rows, columns, self.depth = (COOPERATIVE_SHAPES | BYTE_SHAPES)[feature]
        self._sums = I32 if feature in BYTE_SHAPES else F32
        self.name = feature + f"/{lanes}" * (lanes != 32)
        self.lanes, self.sides = lanes, (rows, columns)
        self.run = min(4, rows * columns // lanes)

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        return []

    def held(self, side: int, lane: Index) -> list[Index]:
        abreast = self.sides[1] // self.run
        if side:
            return [lane % abreast * self.run + n for n in range(self.run)]
        return [lane // abreast + row for row in range(0, self.sides[0], self.lanes // abreast)]

    def multiply(
        self, b: GpuBuilder, first: Sequence[Value], second: Sequence[Value], acc: Sequence[Value]
    ) -> list[Value]:
        return [Value(gpu.subgroup_mma_compute(*first, *second, *acc))]

    def filled(self, b: GpuBuilder, number: float = 0) -> list[Value]:
        """Return an accumulator matrix that holds one number."""
        kind = _matrix(*self.sides, self._sums.short, "C")
        element = b.constant(number) if number else b.zero(self._sums)
        return [Value(gpu.subgroup_mma_constant_matrix(kind, element))]

    def order_of(self, side: int, pitches: tuple[int, int]) -> tuple[int, bool]:
        """Return an operand's leading dimension, and whether it is column-major.

        `pitches` are the strides along the side and along K. K is the columns of A, but the rows of
        B.
        """
        return max(pitches), (pitches[1] == 1) == bool(side)

    def load(
        self, b: GpuBuilder, side: int, memory: Buffer, at: Index, pitches: tuple[int, int]
    ) -> list[Value]:
        """Load a block of operand A (side 0) or B (side 1) from shared memory."""
        lead, by_columns = self.order_of(side, pitches)
        shape = (self.depth, self.sides[1]) if side else (self.sides[0], self.depth)
        element = {I8: "si8", U8: "ui8", F16: "f16"}[memory.dtype]
        kind, place = _matrix(*shape, element, "AB"[side]), [b.address(at)]
        made = gpu.SubgroupMmaLoadMatrixOp(kind, memory.memref, place, lead, transpose=by_columns)
        return [Value(made.result)]

    def store(
        self, b: GpuBuilder, acc: Sequence[Value], memory: Buffer, at: Index, pitch: int
    ) -> None:
        """Store an accumulator matrix to shared memory, row-major."""
        gpu.subgroup_mma_store_matrix(*acc, memory.memref, [b.address(at)], pitch)


def _matrix(rows: int, columns: int, element: str, role: str) -> ir.Type:
    return ir.Type.parse(f'!gpu.mma_matrix<{rows}x{columns}x{element}, "{role}Op">')


_COOPERATIVE = {
    (feature, lanes): Cooperative(feature, lanes)
    for feature in COOPERATIVE_SHAPES | BYTE_SHAPES
    for lanes in (8, 16, 32, 64)
}
UNITS: dict[str, MatrixUnit] = {
    unit.name: unit for unit in (MmaSync(), Mfma(), Wmma(), Wmma12(), *_COOPERATIVE.values())
}


def matrix_unit(target: GpuTarget, dtype: DType) -> MatrixUnit | None:
    """Return the target's MMA instruction for `dtype`, or None if it has none."""
    if dtype in (F16, I8) and (feature := cooperative_feature(target, dtype == I8)):
        return _COOPERATIVE.get((feature, target.subgroup_size))
    if dtype not in target.matrix_types:
        return None
    amd = {"gfx11": "wmma", "gfx12": "wmma12"}.get(target.arch[:5], "mfma")
    return UNITS["mma.sync" if target.backend == "cuda" else amd]


def unit_for(nest: Nest, target: GpuTarget) -> MatrixUnit | None:
    """Return the MMA instruction that takes a GEMM's operands as they are stored, if any."""
    is_unsigned = any(nest.dtypes[tensor.kind] == U8 for tensor in nest.operands)
    if is_unsigned and UNSIGNED_MATRICES not in target.features:
        return None
    return matrix_unit(target, nest.dtype)


def _register(values: Sequence[Value], shape: list[int]) -> ir.Value:
    """Pack scalars into a vector of `shape`. Integers are the bits of bf16, and are cast to it."""
    packed = vector.from_elements(ir.VectorType.get(shape, values[0].type), list(values))
    if isinstance(values[0].type, ir.IntegerType):
        return arith.bitcast(ir.VectorType.get(shape, ir.BF16Type.get()), packed)
    return packed
