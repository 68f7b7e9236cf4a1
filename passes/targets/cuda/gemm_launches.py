"""The generator of tensor-core GEMMs, with their packing and split-K launches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.sizes import as_typical, is_static, typical
from stridewise.core.spec import TensorSpec, dense
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops, flat_spec
from stridewise.passes.ir.terms import Term
from stridewise.passes.kernels.column_sums import ColumnSums, SumsColumns
from stridewise.passes.kernels.gemm.gemv import GemvSchedule
from stridewise.passes.kernels.gemm.launches import conv_dispatch, in_nest_order
from stridewise.passes.kernels.gemm.nest import nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.cuda import column_sums, packing, split_k
from stridewise.passes.targets.cuda.gemm_kernel import GemmKernel
from stridewise.passes.targets.cuda.heuristics import ranked_schedules, suits_tensor_cores
from stridewise.passes.targets.cuda.operands import Packing
from stridewise.passes.targets.cuda.output import (
    PARTIAL_WIDTH,
    extra_widths,
    partial_elements,
)
from stridewise.passes.targets.cuda.ptx import RESIDENT_WORKGROUPS, PtxBuilder
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule
from stridewise.passes.targets.cuda.space import tensor_core_neighbours, tensor_core_starts
from stridewise.passes.targets.cuda.stream_k import Turns
from stridewise.passes.targets.cuda.targets import MOST_BINDINGS
from stridewise.passes.targets.cuda.tiling import Tiling, gemm_on_unit, tiling_of
from stridewise.passes.targets.gpu.builder import gpu_loops, most_elements
from stridewise.passes.targets.gpu.gemm_launches import PortableGemms
from stridewise.passes.targets.gpu.gemm_plan import COLUMNS, ROWS
from stridewise.passes.targets.gpu.gemv import GpuGemv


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
        tiling = tiling_of(problem := column_sums.with_extras(sums), schedule)
        # Stream-K binds one more tensor.
        has_room = len(problem.operands) + len(sums.terms) + 2 <= MOST_BINDINGS
        return column_sums.row_blocks(tiling) if has_room else None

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
            return _gemm(library, problem, tiling, [*specs, problem.result], values, sums.terms)
        elements = schedule.splits * partial_elements(tiling.gemm)
        partials = flat_spec("partial sums", elements, problem.accumulator)
        parts = _gemm(library, problem, tiling, [*specs[:2], partials], values[:2])
        kernel = _split_k(target, problem, tiling, [partials, *specs[2:], problem.result])
        return library.launch(kernel, [*parts, *values[2:]])


def _gemm(
    library: KernelLibrary,
    problem: GemmProblem,
    tiling: Tiling,
    specs: Sequence[TensorSpec],
    values: Sequence[ir.Value],
    summed: Sequence[Term] = (),
) -> list[ir.Value]:
    """Launch the GEMM itself, and return what it writes: the last of `specs`, and any sums."""
    gemm, schedule, target = tiling.gemm, tiling.schedule, cast(GpuTarget, library.target)
    kernel, identity = GemmKernel(tiling, problem.term, summed), (problem, schedule, *summed)
    shape = tiling.grid[ROWS] * tiling.grid["phase"], gemm.sides[COLUMNS].size
    sums = [dense("chunks", shape, term.dtype) for term in summed]
    slots = [Turns(tiling).slots] if tiling.shared_blocks else []
    outputs = *specs[2:], *sums
    widths = *extra_widths(gemm, gemm.result_width, specs[2:-1]), *[1] * (1 + len(sums))

    emit = kernel.emit_persistent if schedule.persistent else kernel.emit
    every = *specs[:2], *outputs, *slots
    body = _loops(target, tiling.workgroups, tiling.threads, every, emit, (1, 1, *widths, 1))
    resident = min(tiling.resident(target), ceil_div(typical(tiling.workgroups), target.processors))
    body = replace(body, attributes={RESIDENT_WORKGROUPS: f"{max(resident, 1)} : i32"})
    dispatch, written = conv_dispatch(problem, schedule, ()), 1 + len(sums)
    moved = (dispatch.bytes or 0) + sum(spec.nbytes for spec in sums)
    dispatch = replace(dispatch, operands=every, written=written + len(slots), bytes=moved)
    results = library.launch(Launch(identity, dispatch, body), values)
    if not slots:
        return results
    every, sizes = (*slots, *outputs), (tiling.shared_blocks, tiling.threads)
    body = _loops(target, *sizes, every, kernel.emit_shared, (PARTIAL_WIDTH, *widths))
    dispatch = Dispatch(
        "sum_shared_blocks", "compute", bytes=slots[0].nbytes, operands=every, written=written
    )
    return library.launch(
        Launch(identity, dispatch, body), [results[-1], *values[2:], *results[:-1]]
    )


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
