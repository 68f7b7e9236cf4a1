"""The builder that GPU kernels use. Values are scalars; only loads and stores are wide."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import gpu, memref

from stridewise.passes.kernels.builder import Buffer, Builder, Value
from stridewise.passes.kernels.index import Condition, Index, ceil_div
from stridewise.passes.targets import GpuTarget

# Vulkan and CUDA both allow this many workgroups along each dimension of a launch.
GRID_SIDE = 65535


def translation(target: GpuTarget, threads: int) -> str:
    fixed = target.backend in ("cuda", "rocm")
    subgroup = f" subgroup_size = {target.subgroup_size}" if fixed else ""
    return f"pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1]{subgroup}"


def grid(workgroups: int) -> tuple[int, int]:
    """It may hold a few more than were asked for."""
    height = ceil_div(workgroups, GRID_SIDE)
    return ceil_div(workgroups, height), height


class GpuBuilder(Builder):
    def __init__(self, threads: int, workgroups: int, largest_buffer: int) -> None:
        super().__init__()
        if largest_buffer < 2**30:
            # GPUs emulate 64-bit arithmetic. The margin is for positions in the padding.
            self.index_type = ir.IntegerType.get_signless(32)
        self.thread = self.from_index(gpu.thread_id(gpu.Dimension.x), threads)
        width, height = grid(workgroups)
        self.workgroup = self.workgroup_id(height, 1) * width + self.workgroup_id(width)

    def shared(self, elements: int, dtype: str = "float32") -> Buffer:
        return self.allocate(elements, "#gpu.address_space<workgroup>", dtype)

    def barrier(self) -> None:
        ir.Operation.create("gpu.barrier")

    def read(self, buffer: Buffer, at: Index, valid: Condition = True) -> list[Value]:
        """`buffer.width` neighbours from an aligned position, or zeros where it is not valid."""
        return [self.widen(raw, buffer.dtype) for raw in self.read_stored(buffer, at, valid)]

    def read_stored(self, buffer: Buffer, at: Index, valid: Condition = True) -> list[Value]:
        """As `read`, without widening to f32."""
        # Reading the first element instead of branching keeps the loads of a step together.
        safe = self.choose(valid, at // buffer.width, 0)
        raw = memref.load(buffer.memref, [self.address(safe)])
        raw = self.select(
            valid, raw, self.splat(raw.type, 0 if buffer.dtype == "bfloat16" else 0.0)
        )
        return [self.lane(raw, number) for number in range(buffer.width)]

    def write_stored(self, raw: Value, buffer: Buffer, at: Index) -> None:
        memref.store(raw, buffer.memref, [self.address(at // buffer.width)])

    def write(self, values: Sequence[Value], buffer: Buffer, at: Index) -> None:
        self.write_stored(self._narrow(self.pack(values), buffer.dtype), buffer, at)
