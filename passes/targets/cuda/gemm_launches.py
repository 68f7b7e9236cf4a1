"""The generator of tensor-core GEMMs, with their packing and split-K launches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.sizes import as_typical, is_static, typical
from stridewise.core.spec import TensorSpec, dense
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, delinearize
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops, flat_spec
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.column_sums import ColumnSums, SumsColumns
from stridewise.passes.kernels.gemm.gemv import GemvSchedule
from stridewise.passes.kernels.gemm.launches import conv_dispatch, in_nest_order
from stridewise.passes.kernels.gemm.nest import nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.cuda import column_sums, packing, split_k
from stridewise.passes.targets.cuda.column_sums import BlockSums
from stridewise.passes.targets.cuda.heuristics import ranked_schedules, suits_tensor_cores
from stridewise.passes.targets.cuda.mma import mma_of
from stridewise.passes.targets.cuda.operands import Packing
from stridewise.passes.targets.cuda.output import (
    PARTIAL_WIDTH,
    PartialSums,
    Result,
    extra_widths,
    partial_elements,
)
from stridewise.passes.targets.cuda.pipeline import Pipeline
from stridewise.passes.targets.cuda.ptx import RESIDENT_WORKGROUPS, PtxBuilder
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule
from stridewise.passes.targets.cuda.space import tensor_core_neighbours, tensor_core_starts
from stridewise.passes.targets.cuda.staging import stage_accumulators, write_out
from stridewise.passes.targets.cuda.tiling import TILE_ALIGNMENT, Tiling, gemm_on_unit, tiling_of
from stridewise.passes.targets.gpu.builder import gpu_loops, most_elements
from stridewise.passes.targets.gpu.gemm_launches import PortableGemms
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS
from stridewise.passes.targets.gpu.gemv import GpuGemv
from stridewise.passes.targets.gpu.output import select_phase


class TensorCoreGemms(PortableGemms, SumsColumns):
    """Generates tensor-core GEMMs. The tuner may also try the portable ones."""

    schedule_types = (TensorCoreSchedule, *PortableGemms.schedule_types)
    schedule_version = "tensor-cores-1"

    def serves(self, problem: Any) -> bool:
        return super().serves(problem) and suits_tensor_cores(problem, self.target, self.options)

    def default(self, problem: GemmProblem) -> TensorCoreSchedule:
        return ranked_schedules(problem, self.target)[0]

    def generalized(self, problem: GemmProblem, schedule: Any) -> Any:
        """Return the schedule if it holds under dynamic shapes, or else the best one that does.

        A halo needs static sizes along its axes, and an operand that was aligned only by chance may
        now need packing.
        """
        if not isinstance(schedule, TensorCoreSchedule):
            return super().generalized(problem, schedule)
        planned = as_typical(problem)
        for each in schedule, *ranked_schedules(planned, self.target):
            plain = gemm_on_unit(nest_of(problem), each.unit)
            spanned = list(plain.nest.phases)[::-1][: each.halo]
            sizes = (plain.nest.windowed.axes[axis].size for axis in spanned)
            if each.halo <= plain.most_halo and is_static(*sizes) and self.accepts(problem, each):
                return each
        return super().generalized(problem, super().default(planned))

    def accepts(self, problem: GemmProblem, schedule: Any) -> bool:
        if not isinstance(schedule, TensorCoreSchedule):
            return True
        tiling = tiling_of(problem, schedule)
        return bool(tiling.is_sound and tiling.resident(self.target))

    def starts(self, problem: GemmProblem) -> Sequence[Any]:
        return tensor_core_starts(problem, self.target)

    def neighbours(self, problem: GemmProblem, schedule: Any) -> Sequence[Any]:
        if isinstance(schedule, TensorCoreSchedule):
            return tensor_core_neighbours(problem, self.target, schedule)
        return super().neighbours(problem, schedule)

    def lower(
        self,
        library: KernelLibrary,
        problem: GemmProblem,
        schedule: Any,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        if not isinstance(schedule, TensorCoreSchedule):
            return super().lower(library, problem, schedule, operands)
        return self.lower_with_sums(library, ColumnSums(problem), schedule, operands)

    def row_blocks(self, sums: ColumnSums, schedule: Any, columns: int) -> int | None:
        is_in_rows = sums.problem.result.memory_shape[-1] == columns
        if not (isinstance(schedule, TensorCoreSchedule) and is_in_rows):
            return None
        return column_sums.row_blocks(tiling_of(column_sums.with_extras(sums), schedule))

    def lower_with_sums(
        self, library: KernelLibrary, sums: ColumnSums, schedule: Any, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        problem = column_sums.with_extras(sums)
        target, tiling = self.target, tiling_of(problem, schedule)
        specs, values = (in_nest_order(problem, each) for each in (problem.operands, operands))
        for at, operand in enumerate(tiling.gemm.operands.values()):
            if operand.packing:
                kernel = _packing(target, operand.packing, specs[at])
                specs[at] = kernel.dispatch.operands[-1]
                (values[at],) = library.launch(kernel, [values[at]])
        if schedule.splits == 1:
            kernel = _gemm(target, problem, tiling, [*specs, problem.result], sums.terms)
            return library.launch(kernel, values)
        elements = schedule.splits * partial_elements(tiling.gemm)
        partials = flat_spec("partial sums", elements, problem.accumulator)
        parts = library.launch(_gemm(target, problem, tiling, [*specs[:2], partials]), values[:2])
        kernel = _split_k(target, problem, tiling, [partials, *specs[2:], problem.result])
        return library.launch(kernel, [*parts, *values[2:]])


def _gemm(
    target: GpuTarget,
    problem: GemmProblem,
    tiling: Tiling,
    specs: Sequence[TensorSpec],
    summed: Sequence[Term] = (),
) -> Launch:
    """Return the launch of the GEMM itself: the main loop, then the epilogue and its sums."""
    gemm, schedule = tiling.gemm, tiling.schedule

    def emit(b: PtxBuilder, *buffers: Buffer) -> None:
        first, second, *extras, written = buffers[: len(specs)]
        memory = b.shared_bytes(column_sums.shared_bytes(tiling, summed), TILE_ALIGNMENT)
        place, mma = delinearize(b.workgroup, tiling.grid), mma_of(b, tiling)
        for phases in select_phase(b, gemm.nest, place["phase"]):
            acc = Pipeline(mma, memory, (first, second), phases, place).run()
            b.barrier()
            stage_accumulators(mma, acc, memory)
            b.barrier()
            output: Result | PartialSums = PartialSums(b, gemm, written, place)
            if schedule.splits == 1:
                sums = BlockSums(b, tiling, summed, buffers[len(specs) :]) if summed else None
                width = gemm.result_width
                output = Result(b, gemm, written, width, problem.term, extras, phases, place, sums)
            write_out(b, tiling, memory, place, output)

    extras = extra_widths(gemm, gemm.result_width, specs[2:-1])
    shape = tiling.grid[ROWS] * tiling.grid["phase"], gemm.sides[COLUMNS].size
    partials = [dense("chunks", shape, term.dtype) for term in summed]
    widths = 1, 1, *extras, *[1] * (1 + len(summed))
    body = _loops(target, tiling.workgroups, tiling.threads, specs, emit, widths)
    resident = min(tiling.resident(target), ceil_div(typical(tiling.workgroups), target.processors))
    body = replace(body, attributes={RESIDENT_WORKGROUPS: f"{max(resident, 1)} : i32"})
    dispatch = conv_dispatch(problem, schedule, ())
    moved = (dispatch.bytes or 0) + sum(spec.nbytes for spec in partials)
    written = 1 + len(summed)
    dispatch = replace(dispatch, operands=(*specs, *partials), written=written, bytes=moved)
    return Launch((problem, schedule, *summed), dispatch, body)


def _packing(target: GpuTarget, how: Packing, spec: TensorSpec) -> Launch:
    """Return the launch that packs one operand."""
    packer = packing.Packer(how, spec.dtype.itemsize)
    specs = spec, flat_spec(f"packed {spec.name}", how.elements, spec.dtype)
    dispatch = Dispatch.over(f"pack_{spec.name}", "copy", specs, flops=0)
    body = _loops(target, packer.workgroups, packing.THREADS, specs, packer.emit)
    return Launch((specs, how), dispatch, body)


def _split_k(
    target: GpuTarget, problem: GemmProblem, tiling: Tiling, specs: Sequence[TensorSpec]
) -> Launch:
    """Return the launch that adds the partial sums of split-K and applies the epilogue."""
    reduction = split_k.SplitKReduction(tiling.gemm, tiling.schedule.splits, target.processors)
    widths = (PARTIAL_WIDTH, *extra_widths(tiling.gemm, reduction.width, problem.extras), 1)
    emit = partial(reduction.emit, epilogue=problem.term)
    body = _loops(target, math.prod(reduction.grid.values()), split_k.THREADS, specs, emit, widths)
    return Launch((problem, tiling.schedule), Dispatch.over("sum_splits", "compute", specs), body)


def _loops(
    target: GpuTarget,
    workgroups: int,
    threads: int,
    specs: Sequence[TensorSpec],
    emit: Callable[..., None],
    widths: Sequence[int] = (),
) -> Loops:
    return gpu_loops(target, workgroups, threads, most_elements(specs), emit, widths, PtxBuilder)


class TensorCoreProducts(GpuGemv, TensorCoreGemms):
    """Generates the convolutions and matmuls of the dtypes that tensor cores take."""

    schedule_types = (*TensorCoreGemms.schedule_types, GemvSchedule)
