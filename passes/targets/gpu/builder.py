"""The IR builder for GPU kernels, and helpers that wrap a kernel's body for launch.

On SPIR-V targets, kernels compute on scalars only.
"""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu, llvm, memref

from stridewise.core.artifact import Guard
from stridewise.core.dtypes import F32, DType
from stridewise.core.sizes import ends, example, is_static, smallest
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import GpuTarget, has_dependent_launch
from stridewise.errors import UnsupportedError
from stridewise.passes.ir.builder import Buffer, Builder, Numbers, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div
from stridewise.passes.ir.launch import KernelLibrary, Loops

# Vulkan and CUDA both allow this many workgroups along each dimension of a launch.
_GRID_SIDE = 65535
_VECTOR_BYTES, _MOST_LANES = 16, 8
_THREADS, _MOST_ITERATIONS = 128, 65535
# Smaller buffers are indexed in 32 bits, since GPUs emulate 64-bit arithmetic. The margin is for
# positions in the padding.
MOST_NARROW_ELEMENTS = 2**30


class GpuBuilder(Builder):
    """A builder with thread ids, shared memory, barriers and vector accesses to buffers."""

    def __init__(
        self, threads: int, workgroups: int, largest_buffer: int, numbers: Numbers
    ) -> None:
        narrow = example(largest_buffer) < MOST_NARROW_ELEMENTS
        super().__init__(numbers, ir.IntegerType.get_signless(32) if narrow else None)
        self.thread = self.from_index(gpu.thread_id(gpu.Dimension.x), threads)
        width, height = _grid(workgroups)
        width = width if is_static(width) else _GRID_SIDE
        self.workgroup = self.workgroup_id(height, 1) * width + self.workgroup_id(width)

    def shared(self, elements: int, dtype: DType = F32) -> Buffer:
        """Allocate a buffer in shared (workgroup) memory."""
        return self.allocate(elements, "#gpu.address_space<workgroup>", dtype)

    def barrier(self) -> None:
        """Emit a barrier for all threads of the workgroup."""
        ir.Operation.create("gpu.barrier")

    def shuffled(self, value: Value, apart: int, lanes: int) -> Value:
        """Return `value` from the lane whose number is this lane's XOR `apart`, of `lanes`."""
        numbers = (arith.constant(ir.IntegerType.get_signless(32), n) for n in (apart, lanes))
        return Value(gpu.ShuffleOp(value, *numbers, gpu.ShuffleMode.XOR).shuffleResult)

    def takes_vectors(self, buffer: Buffer) -> bool:
        return buffer.width > 1

    def load(self, buffer: Buffer, at: Index, lanes: int = 1, count: Index | None = None) -> Value:
        """Load and widen a value. From a buffer of vectors, load the vector that holds `at`."""
        if buffer.width == 1:
            return super().load(buffer, at, lanes, count)
        raw = memref.load(buffer.memref, [self.address(at // buffer.width)])
        return self.widen(Value(raw), buffer.dtype)

    def store(self, value: Value, buffer: Buffer, at: Index, count: Index | None = None) -> None:
        if buffer.width == 1:
            super().store(value, buffer, at, count)
        else:
            self.write_stored(self.narrow(value, buffer.dtype), buffer, at)

    def read(self, buffer: Buffer, at: Index, valid: Condition = True) -> list[Value]:
        """Load `buffer.width` elements as f32 from an aligned offset, or zeros if not `valid`."""
        return [self.widen(raw, buffer.dtype) for raw in self.read_stored(buffer, at, valid)]

    def read_factors(self, buffer: Buffer, at: Index, valid: Condition = True) -> list[Value]:
        """Load as `read` does, and also widen bytes to the i32 in which they are multiplied."""
        values = self.read(buffer, at, valid)
        return [self.convert(each, buffer.dtype, buffer.dtype.accumulator) for each in values]

    def read_stored(self, buffer: Buffer, at: Index, valid: Condition = True) -> list[Value]:
        """Load as `read` does, but keep the elements in their storage type."""
        # Reading the first element instead of branching keeps the loads of a step together.
        safe = self.choose(valid, at // buffer.width, 0)
        raw = Value(memref.load(buffer.memref, [self.address(safe)]))
        raw = self.select(valid, raw, self.zeros(raw.type, buffer.dtype))
        return [self.lane(raw, number) for number in range(buffer.width)]

    def write_stored(self, raw: Value, buffer: Buffer, at: Index) -> None:
        """Store a scalar or a vector that already has the buffer's storage type."""
        memref.store(raw, buffer.memref, [self.address(at // buffer.width)])

    def write(self, values: Sequence[Value], buffer: Buffer, at: Index) -> None:
        """Narrow `buffer.width` scalars and store them in one access, at an aligned offset."""
        self.write_stored(self.narrow(self.pack(values), buffer.dtype), buffer, at)


def gpu_loops(
    target: GpuTarget,
    workgroups: int,
    threads: int,
    largest_buffer: int,
    emit: Callable[..., None],
    widths: Sequence[int] = (),
    builder: type[GpuBuilder] = GpuBuilder,
) -> Loops:
    """Return a kernel body that runs `emit(builder, *buffers)` in each of the workgroups.

    `largest_buffer`, in elements, decides whether indices have 32 or 64 bits.
    """

    def body(buffers: list[Buffer], numbers: Numbers) -> None:
        b = builder(threads, workgroups, largest_buffer, numbers)
        if has_dependent_launch(target):
            # The launch may have begun early. Wait for the kernel before, and let the next begin.
            text = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
            llvm.InlineAsmOp(None, [], text, "~{memory}", has_side_effects=True)
        with b.when(b.less(b.workgroup, workgroups)):
            emit(b, *buffers)

    how = f"pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1]"
    # On Vulkan this pins a size that could otherwise vary, as AMD's and Intel's do.
    if target.backend in ("cuda", "rocm") or has_subgroups(target, threads):
        how += f" subgroup_size = {target.subgroup_size}"
    return Loops(_grid(workgroups), how, body, widths)


def has_subgroups(target: GpuTarget, threads: int) -> bool:
    """Return whether a Vulkan workgroup of this size is made of whole subgroups that shuffle."""
    return "subgroups" in target.features and threads % target.subgroup_size == 0


def thread_for_each(
    target: GpuTarget,
    count: int,
    specs: Sequence[TensorSpec],
    widths: Sequence[int],
    emit: Callable[..., None],
    builder: type[GpuBuilder] = GpuBuilder,
) -> Loops:
    """Return a kernel body in which thread i runs `emit(builder, i, *buffers)`, for i < `count`."""

    def guarded(b: GpuBuilder, *buffers: Buffer) -> None:
        with b.when(b.less(number := b.workgroup * _THREADS + b.thread, count)):
            emit(b, number, *buffers)

    largest = most_elements(specs)
    return gpu_loops(target, ceil_div(count, _THREADS), _THREADS, largest, guarded, widths, builder)


def require_short_loops(library: KernelLibrary, iterations: int, subject: str) -> None:
    """Refuse, on Vulkan, more iterations in a thread than Mesa's software driver runs."""
    if library.target.backend == "vulkan":
        guard = Guard(_MOST_ITERATIONS - iterations, f"{subject} is too long for Vulkan")
        if ends(guard.margin)[1] < 0:
            raise UnsupportedError(guard.message)
        library.require(guard)


def most_elements(specs: Sequence[TensorSpec]) -> int:
    """Return the element count of the largest tensor, taking dynamic sizes from the example."""
    return max(example(spec.elements) for spec in specs)


def widest_access(target: GpuTarget, specs: Sequence[TensorSpec]) -> int:
    """Return how many elements of each tensor a thread can load and compute on as one vector."""
    if target.backend not in ("cuda", "rocm"):
        return 1
    return min(_VECTOR_BYTES // max(spec.dtype.itemsize for spec in specs), _MOST_LANES)


def _grid(workgroups: int) -> tuple[int, int]:
    """Return the width and height of a grid of at least `workgroups`. It may hold a few more."""
    height = ceil_div(workgroups, _GRID_SIDE)
    width = ceil_div(workgroups, height) if is_static(height) else smallest(workgroups, _GRID_SIDE)
    return width, height
