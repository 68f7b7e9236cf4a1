"""The generator of convolutions and matmuls that works on any GPU."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import HALF_TYPES
from stridewise.core.sizes import largest, typical
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import TF32, GpuTarget
from stridewise.errors import UnsupportedError
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.kernels.gemm import launches
from stridewise.passes.kernels.gemm.nest import nest_of
from stridewise.passes.kernels.gemm.problem import ConvProblem, GemmProblem, operand_roles
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.transpose import Transpose
from stridewise.passes.targets.gpu.builder import (
    GpuBuilder,
    gpu_loops,
    most_elements,
    require_short_loops,
)
from stridewise.passes.targets.gpu.gemm import emit_gemm
from stridewise.passes.targets.gpu.gemm_plan import Gemm, K, gemm_for
from stridewise.passes.targets.gpu.heuristics import LONGEST_SUM, choose_portable_schedule
from stridewise.passes.targets.gpu.output import Output
from stridewise.passes.targets.gpu.schedule import DirectSchedule, GemmSchedule
from stridewise.passes.targets.gpu.space import gpu_neighbours, gpu_starts
from stridewise.passes.targets.gpu.transpose import GpuTransposes
from stridewise.passes.targets.gpu.unstaged import Unstaged, emit_unstaged

_SPLIT_K_THREADS = 128
# A filter that is read this often is worth a launch that transposes it.
_USES_FOR_A_COPY = 1024


class PortableGemms(Generator[GemmProblem, GpuTarget]):
    """Generates a portable implicit GEMM or an unstaged kernel, and any split-K reduction."""

    family = GemmProblem
    schedule_version = "gpu-1"
    schedule_types: ClassVar[tuple[type, ...]] = (GemmSchedule, DirectSchedule)

    def default(self, problem: GemmProblem) -> Any:
        schedule = choose_portable_schedule(problem, self.target)
        # An epilogue needs the whole sum, and the kernel that adds the splits takes only floats.
        if problem.term is not None or not problem.dtype.is_float:
            return schedule
        splits = ceil_div(self._iterations(problem, schedule), LONGEST_SUM * 2)
        return replace(schedule, splits=schedule.splits * max(splits, 1))

    def _iterations(self, problem: GemmProblem, schedule: Any) -> int:
        """Return a bound on the iterations of all of one thread's loops."""
        nest = nest_of(problem)
        if isinstance(schedule, GemmSchedule):
            gemm = gemm_for(nest, self.target, schedule)
            inner = schedule.depth // gemm.unit.depth if gemm.unit else 0
            return ceil_div(gemm.size(K), schedule.depth * schedule.splits) * (1 + inner)
        extents = ((nest.extents[axis], axis) for axis in Unstaged(nest, schedule).reduction)
        steps = math.prod(ceil_div(n, schedule.unroll.get(axis, 1)) for n, axis in extents)
        # The outer loops of a nest turn fewer times in all than the innermost.
        return 2 * ceil_div(steps, schedule.sharers * schedule.splits)

    def generalized(self, problem: GemmProblem, schedule: Any) -> Any:
        """Adapt a schedule to dynamic shapes: a weight gradient takes more splits as K grows."""
        nest = nest_of(problem)
        if not nest.computes_filter:
            return schedule
        k_size = math.prod(nest.extents[axis] for axis in ("n", *nest.phases))
        each = LONGEST_SUM * getattr(schedule, "sharers", 1)
        return replace(schedule, splits=largest(schedule.splits, ceil_div(k_size, each)))

    def starts(self, problem: GemmProblem) -> Sequence[Any]:
        return gpu_starts(problem, self.target)

    def neighbours(self, problem: GemmProblem, schedule: Any) -> Sequence[Any]:
        return gpu_neighbours(problem, self.target, schedule)

    def allowances(self, problem: GemmProblem) -> tuple[object, ...]:
        return (False, *[TF32] * launches.allows_tf32(problem, self.target, self.options))

    def lower(
        self,
        library: KernelLibrary,
        problem: GemmProblem,
        schedule: Any,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        for spec in (*problem.operands[:2], problem.result):
            if spec.dtype in HALF_TYPES and spec.dtype not in self.target.half_types:
                name = self.target.name
                raise UnsupportedError(f"{name} cannot load or store {spec.dtype}: use float32")
        if not nest_of(problem).computes_filter:
            require_short_loops(library, self._iterations(problem, schedule), "a product's sum")
        if isinstance(problem, ConvProblem) and (wanted := _coalesced_filter(problem)):
            operands, at = list(operands), operand_roles(problem.computes).index("filter")
            moving, transposes = (
                Transpose(problem.filter, wanted),
                GpuTransposes(self.target, self.options),
            )
            (operands[at],) = transposes.lower(library, moving, None, [operands[at]])
            problem = replace(problem, filter=wanted)
        dispatch = launches.conv_dispatch(
            problem, schedule, launches.in_nest_order(problem, problem.operands)
        )
        kernel = Launch((problem, schedule), dispatch, self.body(problem, schedule, dispatch))
        written = library.launch(kernel, launches.in_nest_order(problem, operands))
        if schedule.splits == 1:
            return written
        return library.launch(self._split_k_reduction(problem, schedule.splits), written)

    def body(self, problem: GemmProblem, schedule: Any, dispatch: Dispatch) -> Loops:
        """Return the body of the main kernel, of whichever kind the schedule asks for."""
        nest, is_gemm = nest_of(problem), isinstance(schedule, GemmSchedule)
        plan = gemm_for(nest, self.target, schedule) if is_gemm else Unstaged(nest, schedule)

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            output = Output(nest, buffers[-1], problem.term, buffers[2:-1])
            if isinstance(plan, Gemm):
                emit_gemm(b, plan, buffers[:2], output)
            else:
                emit_unstaged(b, plan, buffers[:2], output)

        first, second, result = map(plan.width, (*nest.operands, nest.result))
        widths = (first, second, *(1 for _ in problem.extras), result)
        workgroups, largest = math.prod(plan.grid.values()), most_elements(dispatch.operands)
        return gpu_loops(self.target, workgroups, plan.threads, largest, emit, widths)

    def _split_k_reduction(self, problem: GemmProblem, splits: int) -> Launch:
        """Return the launch that adds the partial results of split-K."""
        elements, threads = problem.result.elements, _SPLIT_K_THREADS

        def emit(b: GpuBuilder, parts: Buffer, total: Buffer) -> None:
            with b.when(b.less(at := b.workgroup * threads + b.thread, elements)):
                b.store(launches.reduce_splits(b, problem, splits, parts, at), total, at)

        body = gpu_loops(self.target, ceil_div(elements, threads), threads, splits * elements, emit)
        return launches.split_k_reduction(problem, splits, body)


def _coalesced_filter(problem: ConvProblem) -> TensorSpec | None:
    """Return a depthwise filter with its channels innermost, if that is worth a copy.

    In channels-last, neighbouring threads take neighbouring channels. In torch's order each of
    their weights is then in a sector of its own.
    """
    nest, spec = nest_of(problem), problem.filter
    is_strewn = nest.windowed.innermost == "g" and spec.strides[0] != 1 and spec.dtype.is_float
    is_depthwise = problem.image_channels == problem.feature_channels == 1
    uses = typical(problem.features.elements) // problem.groups
    pays = problem.frozen_filter or uses >= _USES_FOR_A_COPY
    if is_depthwise and is_strewn and pays and not nest.computes_filter:
        return replace(spec, order=(*range(1, len(spec.shape)), 0))
    return None
