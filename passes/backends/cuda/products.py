"""The launches of a tensor-core product: any packing, the GEMM, and the sum of its splits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.passes.artifact import Dispatch
from stridewise.passes.backends.cuda import adding, packing
from stridewise.passes.backends.cuda.heuristics import ranked_schedules, suits_tensor_cores
from stridewise.passes.backends.cuda.multipliers import multiplier_of
from stridewise.passes.backends.cuda.operands import Packing
from stridewise.passes.backends.cuda.output import (
    PARTIAL_WIDTH,
    PartialSums,
    Result,
    extra_widths,
    partial_elements,
)
from stridewise.passes.backends.cuda.pipeline import Pipeline
from stridewise.passes.backends.cuda.ptx import RESIDENT_WORKGROUPS, PtxBuilder
from stridewise.passes.backends.cuda.schedule import TensorCoreSchedule
from stridewise.passes.backends.cuda.space import tensor_core_neighbours, tensor_core_starts
from stridewise.passes.backends.cuda.staging import stage, write_out
from stridewise.passes.backends.cuda.tiling import PANEL_ALIGNMENT, Tiling, product_for, tiling_of
from stridewise.passes.backends.gpu.builder import gpu_loops, most_elements
from stridewise.passes.backends.gpu.output import select_phase
from stridewise.passes.backends.gpu.products import PortableProducts
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, spread
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops, flat_spec
from stridewise.passes.ops.products.launches import conv_dispatch, in_nest_order
from stridewise.passes.ops.products.nest import nest_of
from stridewise.passes.ops.products.problem import Problem
from stridewise.passes.signatures.spec import ELEMENT_BYTES, TensorSpec
from stridewise.passes.targets import GpuTarget
from stridewise.sizes import as_typical, is_fixed, typical


class TensorCoreProducts(PortableProducts):
    """The tuner may also try a portable kernel."""

    schedule_types = (TensorCoreSchedule, *PortableProducts.schedule_types)
    schedule_version = "tensor-cores-1"

    def serves(self, problem: Any) -> bool:
        return super().serves(problem) and suits_tensor_cores(problem, self.target, self.options)

    def default(self, problem: Problem) -> TensorCoreSchedule:
        return ranked_schedules(problem, self.target)[0]

    def generalized(self, problem: Problem, schedule: Any) -> Any:
        """A halo needs a known width. And an operand that lay well by chance may need packing."""
        if not isinstance(schedule, TensorCoreSchedule):
            return super().generalized(problem, schedule)
        planned = as_typical(problem)
        for each in schedule, *ranked_schedules(planned, self.target):
            plain = product_for(nest_of(problem), each.unit)
            spanned = list(plain.nest.phases)[::-1][: each.halo]
            sizes = (plain.nest.windowed.axes[axis].size for axis in spanned)
            if each.halo <= plain.most_halo and is_fixed(*sizes):
                tiling = tiling_of(problem, each)
                if tiling.is_sound and tiling.resident(self.target):
                    return each
        return super().generalized(problem, super().default(planned))

    def starts(self, problem: Problem) -> Sequence[Any]:
        return tensor_core_starts(problem, self.target)

    def neighbours(self, problem: Problem, schedule: Any) -> Sequence[Any]:
        if isinstance(schedule, TensorCoreSchedule):
            return tensor_core_neighbours(problem, self.target, schedule)
        return super().neighbours(problem, schedule)

    def lower(
        self, library: KernelLibrary, problem: Problem, schedule: Any, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        if not isinstance(schedule, TensorCoreSchedule):
            return super().lower(library, problem, schedule, operands)
        target, tiling = self.target, tiling_of(problem, schedule)
        specs, values = (in_nest_order(problem, each) for each in (problem.operands, operands))
        for at, operand in enumerate(tiling.product.operands.values()):
            if operand.packing:
                kernel = _packing(target, operand.packing, specs[at])
                specs[at] = kernel.dispatch.operands[-1]
                (values[at],) = library.launch(kernel, [values[at]])
        if schedule.splits == 1:
            return library.launch(_gemm(target, problem, tiling, [*specs, problem.result]), values)
        partials = flat_spec("partial sums", schedule.splits * partial_elements(tiling.product))
        parts = library.launch(_gemm(target, problem, tiling, [*specs[:2], partials]), values[:2])
        kernel = _adding(target, problem, tiling, [partials, *specs[2:], problem.result])
        return library.launch(kernel, [*parts, *values[2:]])


def _gemm(
    target: GpuTarget, problem: Problem, tiling: Tiling, specs: Sequence[TensorSpec]
) -> Launch:
    product, schedule = tiling.product, tiling.schedule

    def emit(b: PtxBuilder, *buffers: Buffer) -> None:
        first, second, *extras, written = buffers
        memory = b.shared_bytes(tiling.shared_bytes, PANEL_ALIGNMENT)
        place, multiplier = spread(b.workgroup, tiling.grid), multiplier_of(b, tiling)
        for phases in select_phase(b, product.nest, place["phase"]):
            sums = Pipeline(multiplier, memory, (first, second), phases, place).run()
            b.barrier()
            stage(multiplier, sums, memory)
            b.barrier()
            output: Result | PartialSums = PartialSums(b, product, written, place)
            if schedule.splits == 1:
                width, steps = product.result_width, problem.epilogue
                output = Result(b, product, written, width, steps, extras, phases, place)
            write_out(b, tiling, memory, place, output)

    extras = extra_widths(product, product.result_width) if schedule.splits == 1 else []
    body = _loops(target, tiling.workgroups, tiling.threads, specs, emit, (1, 1, *extras, 1))
    resident = min(tiling.resident(target), ceil_div(typical(tiling.workgroups), target.processors))
    body = replace(body, attributes={RESIDENT_WORKGROUPS: f"{max(resident, 1)} : i32"})
    dispatch = replace(conv_dispatch(problem, schedule, ()), operands=tuple(specs))
    return Launch((problem, schedule), dispatch, body)


def _packing(target: GpuTarget, how: Packing, spec: TensorSpec) -> Launch:
    packer = packing.Packer(how, ELEMENT_BYTES[spec.dtype])
    specs = spec, flat_spec(f"packed {spec.name}", how.elements, spec.dtype)
    dispatch = Dispatch.over(f"pack_{spec.name}", "copy", specs, flops=0)
    body = _loops(target, packer.workgroups, packing.THREADS, specs, packer.emit)
    return Launch((specs, how), dispatch, body)


def _adding(
    target: GpuTarget, problem: Problem, tiling: Tiling, specs: Sequence[TensorSpec]
) -> Launch:
    adder = adding.Adder(tiling.product, tiling.schedule.splits, target.processors)
    widths = (PARTIAL_WIDTH, *extra_widths(tiling.product, adder.width), 1)
    emit = partial(adder.emit, steps=problem.epilogue)
    body = _loops(target, math.prod(adder.grid.values()), adding.THREADS, specs, emit, widths)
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
