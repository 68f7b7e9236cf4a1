"""The launches of a tensor-core product: any packing, the GEMM, and the sum of its splits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import Buffer, Value
from stridewise.passes.kernels.cuda import adding, packing
from stridewise.passes.kernels.cuda.multipliers import multiplier_of
from stridewise.passes.kernels.cuda.operands import Packing
from stridewise.passes.kernels.cuda.output import (
    PARTIAL_WIDTH,
    PartialSums,
    Result,
    extra_widths,
    partial_elements,
)
from stridewise.passes.kernels.cuda.pipeline import Pipeline
from stridewise.passes.kernels.cuda.ptx import RESIDENT_WORKGROUPS, PtxBuilder
from stridewise.passes.kernels.cuda.schedule import TensorCoreSchedule
from stridewise.passes.kernels.cuda.staging import stage, write_out
from stridewise.passes.kernels.cuda.tiling import PANEL_ALIGNMENT, Tiling, tiling_of
from stridewise.passes.kernels.gpu.addressing import select_phase
from stridewise.passes.kernels.gpu.builder import grid, translation
from stridewise.passes.kernels.index import ceil_div, spread
from stridewise.passes.kernels.launches import conv_dispatch, in_nest_order
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary, Loops, flat_spec
from stridewise.passes.kernels.problem import Problem
from stridewise.passes.signatures.spec import ELEMENT_BYTES, TensorSpec
from stridewise.passes.targets import GpuTarget

_Emit = Callable[[PtxBuilder, Sequence[Buffer]], None]


def launch_on_tensor_cores(
    library: KernelLibrary,
    target: GpuTarget,
    problem: Problem,
    schedule: TensorCoreSchedule,
    operands: Sequence[Value],
) -> Value:
    tiling = tiling_of(problem, schedule)
    product, split = tiling.product, schedule.splits > 1
    specs, values = (in_nest_order(problem, each) for each in (problem.operands, operands))
    for at, operand in enumerate(product.operands.values()):
        if operand.packing:
            kernel = _packing(target, operand.packing, specs[at])
            specs[at], values[at] = (
                kernel.dispatch.operands[-1],
                library.launch(kernel, [values[at]]),
            )
    if not split:
        return library.launch(_gemm(target, problem, tiling, [*specs, problem.result]), values)
    partials = flat_spec("partial sums", schedule.splits * partial_elements(product))
    parts = library.launch(_gemm(target, problem, tiling, [*specs[:2], partials]), values[:2])
    kernel = _adding(target, problem, tiling, [partials, *specs[2:], problem.result])
    return library.launch(kernel, [parts, *values[2:]])


def _gemm(
    target: GpuTarget, problem: Problem, tiling: Tiling, specs: Sequence[TensorSpec]
) -> KernelDefinition:
    product, schedule = tiling.product, tiling.schedule

    def emit(b: PtxBuilder, buffers: Sequence[Buffer]) -> None:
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
    resident = min(tiling.resident(target), ceil_div(tiling.workgroups, target.processors))
    body = replace(body, attributes={RESIDENT_WORKGROUPS: f"{max(resident, 1)} : i32"})
    dispatch = replace(conv_dispatch(problem, schedule, ()), operands=tuple(specs))
    return KernelDefinition((problem, schedule), dispatch, body)


def _packing(target: GpuTarget, how: Packing, spec: TensorSpec) -> KernelDefinition:
    packer = packing.Packer(how, ELEMENT_BYTES[spec.dtype])
    specs = spec, flat_spec(f"packed {spec.name}", how.elements, spec.dtype)
    dispatch = Dispatch(f"pack_{spec.name}", "copy", flops=0, bytes=_bytes(specs), operands=specs)
    body = _loops(target, packer.workgroups, packing.THREADS, specs, packer.emit)
    return KernelDefinition((specs, repr(how)), dispatch, body)


def _adding(
    target: GpuTarget, problem: Problem, tiling: Tiling, specs: Sequence[TensorSpec]
) -> KernelDefinition:
    adder = adding.Adder(tiling.product, tiling.schedule.splits, target.processors)
    body = _loops(
        target,
        math.prod(adder.grid.values()),
        adding.THREADS,
        specs,
        lambda b, buffers: adder.emit(b, buffers, problem.epilogue),
        (PARTIAL_WIDTH, *extra_widths(tiling.product, adder.width), 1),
    )
    dispatch = Dispatch("sum_splits", "compute", bytes=_bytes(specs), operands=tuple(specs))
    return KernelDefinition((problem, tiling.schedule), dispatch, body)


def _bytes(specs: Sequence[TensorSpec]) -> int:
    return sum(spec.nbytes for spec in specs)


def _loops(
    target: GpuTarget,
    workgroups: int,
    threads: int,
    specs: Sequence[TensorSpec],
    emit: _Emit,
    widths: Sequence[int] = (),
) -> Loops:
    def body(buffers: list[Buffer]) -> None:
        b = PtxBuilder(threads, workgroups, max(spec.elements for spec in specs))
        with b.when(b.less(b.workgroup, workgroups)):
            emit(b, buffers)

    return Loops(grid(workgroups), translation(target, threads), body, widths)
