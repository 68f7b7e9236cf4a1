"""The launches of one convolution on a GPU: the kernel, and the sum of its splits."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from stridewise.errors import UnsupportedError
from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import Buffer, Value
from stridewise.passes.kernels.gpu.addressing import Output
from stridewise.passes.kernels.gpu.builder import GpuBuilder, grid, translation
from stridewise.passes.kernels.gpu.direct import Direct, emit_direct
from stridewise.passes.kernels.gpu.gemm import Gemm, emit_gemm
from stridewise.passes.kernels.gpu.matrix import MatrixConv, emit_matrix_conv
from stridewise.passes.kernels.gpu.schedule import (
    DirectSchedule,
    GemmSchedule,
    GpuSchedule,
    MatrixSchedule,
)
from stridewise.passes.kernels.index import ceil_div
from stridewise.passes.kernels.launches import conv_dispatch, in_nest_order, sum_dispatch
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary, Loops, Structured
from stridewise.passes.kernels.nest import nest_of
from stridewise.passes.kernels.problem import ConvProblem
from stridewise.passes.targets import GpuTarget

_SUMMING_THREADS = 128


def launch_gpu_conv(
    library: KernelLibrary,
    target: GpuTarget,
    problem: ConvProblem,
    schedule: GpuSchedule,
    operands: Sequence[Value],
) -> Value:
    if problem.dtype != "float32" and problem.dtype not in target.half_types:
        raise UnsupportedError(f"{target.name} cannot load or store {problem.dtype}: use float32")
    dispatch = conv_dispatch(problem, schedule, in_nest_order(problem, problem.operands))
    body: Loops | Structured
    if isinstance(schedule, MatrixSchedule):
        body = Structured(partial(emit_matrix_conv, MatrixConv(problem, schedule.splits)))
    else:
        body = _portable(target, problem, schedule, dispatch)
    kernel = KernelDefinition((problem, schedule), dispatch, body)
    written = library.launch(kernel, in_nest_order(problem, operands))
    if schedule.splits == 1:
        return written
    return _sum_splits(library, target, problem, schedule.splits, written)


def _portable(
    target: GpuTarget,
    problem: ConvProblem,
    schedule: GemmSchedule | DirectSchedule,
    dispatch: Dispatch,
) -> Loops:
    nest = nest_of(problem)
    plan = Gemm(nest, schedule) if isinstance(schedule, GemmSchedule) else Direct(nest, schedule)
    first, second, result = map(plan.width, (*nest.operands, nest.result))

    def emit(b: GpuBuilder, buffers: Sequence[Buffer]) -> None:
        output = Output(nest, buffers[-1], problem.epilogue, buffers[2:-1])
        if isinstance(plan, Gemm):
            emit_gemm(b, plan, buffers[:2], output)
        else:
            emit_direct(b, plan, buffers[:2], output)

    widths = (first, second, *(1 for _ in problem.extras), result)
    return gpu_loops(
        target, dispatch, math.prod(plan.grid.values()), schedule.threads, emit, widths
    )


def _sum_splits(
    library: KernelLibrary, target: GpuTarget, problem: ConvProblem, splits: int, parts: Value
) -> Value:
    elements = problem.result.elements

    def emit(b: GpuBuilder, buffers: Sequence[Buffer]) -> None:
        source, total = buffers
        at = b.workgroup * _SUMMING_THREADS + b.thread
        with b.when(b.less(at, elements)):
            sums = {0: b.constant(0)}
            with b.carrying(0, splits, sums) as split:
                sums[0] = b.add(sums[0], b.load(source, split * elements + at))
            b.store(sums[0], total, at)

    dispatch = sum_dispatch(problem, splits)
    body = gpu_loops(target, dispatch, ceil_div(elements, _SUMMING_THREADS), _SUMMING_THREADS, emit)
    return library.launch(KernelDefinition(dispatch.operands, dispatch, body), [parts])


def gpu_loops(
    target: GpuTarget,
    dispatch: Dispatch,
    workgroups: int,
    threads: int,
    emit: Callable[[GpuBuilder, Sequence[Buffer]], None],
    widths: Sequence[int] = (),
) -> Loops:
    def body(buffers: list[Buffer]) -> None:
        b = GpuBuilder(threads, workgroups, max(spec.elements for spec in dispatch.operands))
        with b.when(b.less(b.workgroup, workgroups)):
            emit(b, buffers)

    return Loops(grid(workgroups), translation(target, threads), body, widths)
