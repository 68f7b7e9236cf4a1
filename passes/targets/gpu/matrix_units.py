"""The matrix instructions of each GPU, and which lane of a subgroup holds which element.

Each adds the product of two half-precision blocks, over a depth of 16, to a block of f32 sums.
Side 0 is the first operand and the rows of the sums; side 1 is the second and their columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu, vector

from stridewise.core.dtypes import F16, DType
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Index
from stridewise.passes.targets.gpu.builder import GpuBuilder

DEPTH = 16


class MatrixUnit(ABC):
    name: str
    lanes: int
    sides: tuple[int, int]
    # The side along which a lane's sums are neighbours, and how many are.
    run_side: int
    run: int

    @abstractmethod
    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        """The (position, depth) of each element that `lane` passes, in register order."""

    @abstractmethod
    def held(self, side: int, lane: Index) -> list[Index]:
        """A lane's sums are those of each of its rows with each of its columns, row by row."""

    @abstractmethod
    def multiply(
        self, b: GpuBuilder, first: Sequence[Value], second: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        """The operands are as they are stored."""

    def exchange(self, b: GpuBuilder, value: Value, apart: int) -> Value:
        """The value of the lane whose number differs in the bit `apart`."""
        numbers = (arith.constant(ir.IntegerType.get_signless(32), n) for n in (apart, self.lanes))
        return Value(gpu.ShuffleOp(value, *numbers, gpu.ShuffleMode.XOR).shuffleResult)


class MmaSync(MatrixUnit):
    """NVIDIA's mma.sync.m16n8k16, from sm_80 on."""

    name, lanes, sides, run_side, run = "mma.sync", 32, (16, 8), 1, 2

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        positions = range(0, self.sides[side], 8)
        return [
            (lane // 4 + position, lane % 4 * 2 + depth + element)
            for depth in (0, 8)
            for position in positions
            for element in (0, 1)
        ]

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 4 * 2, lane % 4 * 2 + 1] if side else [lane // 4, lane // 4 + 8]

    def multiply(
        self, b: GpuBuilder, first: Sequence[Value], second: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        operands = [_register(values, [len(values) // 2, 2]) for values in (first, second, sums)]
        shape = {"mmaShape": ir.Attribute.parse(f"[16, 8, {DEPTH}]")}
        result = ir.Operation.create("nvgpu.mma.sync", [operands[2].type], operands, shape).result
        return [Value(vector.extract(result, [], [i // 2, i % 2])) for i in range(len(sums))]


class Mfma(MatrixUnit):
    """AMD CDNA's v_mfma_f32_16x16x16."""

    name, lanes, sides, run_side, run = "mfma", 64, (16, 16), 0, 4

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        return [(lane % 16, lane // 16 * 4 + element) for element in range(4)]

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 16] if side else [lane // 16 * 4 + element for element in range(4)]

    def multiply(
        self, b: GpuBuilder, first: Sequence[Value], second: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        operands = [_register(values, [len(values)]) for values in (first, second, sums)]
        shape = dict.fromkeys("mnk", ir.Attribute.parse("16 : i32"))
        op = ir.Operation.create(f"amdgpu.{self.name[:4]}", [operands[2].type], operands, shape)
        return [b.lane(Value(op.result), number) for number in range(len(sums))]


class Wmma(Mfma):
    """AMD RDNA 3's v_wmma_f32_16x16x16. Both halves of a subgroup pass the same operands."""

    name, lanes, run = "wmma", 32, 1

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        return [(lane % 16, depth) for depth in range(DEPTH)]

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 16] if side else [lane // 16 + row for row in range(0, 16, 2)]


class Wmma12(Mfma):
    """RDNA 4's, in which each half of a subgroup passes half of the depth."""

    name, lanes, run = "wmma12", 32, 4

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        return [(lane % 16, lane // 16 * 8 + element) for element in range(8)]

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 16] if side else [lane // 16 * 8 + element for element in range(8)]


class Cooperative(MatrixUnit):
    """Vulkan's cooperative matrices, which do not say which lane holds what.

    So a block is one value, loaded from workgroup memory, and stored there for lanes to read.
    """

    name, lanes, sides, run_side, run = "cooperative", 32, (16, 16), 1, 4

    def operand(self, side: int, lane: Index) -> list[tuple[Index, Index]]:
        return []

    def held(self, side: int, lane: Index) -> list[Index]:
        return [lane % 4 * 4 + n for n in range(4)] if side else [lane // 4, lane // 4 + 8]

    def multiply(
        self, b: GpuBuilder, first: Sequence[Value], second: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        return [Value(gpu.subgroup_mma_compute(*first, *second, *sums))]

    def zeros(self, b: GpuBuilder) -> list[Value]:
        return [Value(gpu.subgroup_mma_constant_matrix(_matrix("f32", "C"), b.constant(0)))]

    def order_of(self, side: int, pitches: tuple[int, int]) -> tuple[int, bool]:
        """From pitches along the side and along the depth, which is the second operand's rows."""
        return max(pitches), (pitches[1] == 1) == bool(side)

    def load(
        self, b: GpuBuilder, side: int, memory: Buffer, at: Index, pitches: tuple[int, int]
    ) -> list[Value]:
        lead, by_columns = self.order_of(side, pitches)
        kind, place = _matrix("f16", "AB"[side]), [b.address(at)]
        made = gpu.SubgroupMmaLoadMatrixOp(kind, memory.memref, place, lead, transpose=by_columns)
        return [Value(made.result)]

    def store(self, b: GpuBuilder, sums: Sequence[Value], memory: Buffer, at: Index) -> None:
        """Row by row, with no gaps."""
        gpu.subgroup_mma_store_matrix(*sums, memory.memref, [b.address(at)], self.sides[1])


def _matrix(element: str, role: str) -> ir.Type:
    return ir.Type.parse(f'!gpu.mma_matrix<16x16x{element}, "{role}Op">')


UNITS: dict[str, MatrixUnit] = {
    unit.name: unit for unit in (MmaSync(), Mfma(), Wmma(), Wmma12(), Cooperative())
}


def matrix_unit(target: GpuTarget, dtype: DType) -> MatrixUnit | None:
    if Cooperative.name in target.features and dtype == F16:
        return UNITS[Cooperative.name]
    if dtype not in target.matrix_types:
        return None
    amd = {"gfx11": "wmma", "gfx12": "wmma12"}.get(target.arch[:5], "mfma")
    return UNITS["mma.sync" if target.backend == "cuda" else amd]


def _register(values: Sequence[Value], shape: list[int]) -> ir.Value:
    packed = vector.from_elements(ir.VectorType.get(shape, values[0].type), list(values))
    if isinstance(values[0].type, ir.IntegerType):
        return arith.bitcast(ir.VectorType.get(shape, ir.BF16Type.get()), packed)
    return packed
