"""Launches of the portable GPU kernels."""

import math
from collections.abc import Callable, Sequence

from stridewise.errors import UnsupportedError
from stridewise.passes.kernels.builder import Buffer, Value
from stridewise.passes.kernels.gpu.addressing import Output
from stridewise.passes.kernels.gpu.builder import GpuBuilder, grid, translation
from stridewise.passes.kernels.gpu.direct import Direct, emit_direct
from stridewise.passes.kernels.gpu.gemm import emit_gemm
from stridewise.passes.kernels.gpu.gemm_plan import Gemm, gemm_for
from stridewise.passes.kernels.gpu.schedule import DirectSchedule, GemmSchedule
from stridewise.passes.kernels.launches import conv_dispatch, in_nest_order
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary, Loops
from stridewise.passes.kernels.nest import nest_of
from stridewise.passes.kernels.problem import Problem
from stridewise.passes.targets import GpuTarget


def launch_portable_conv(
    library: KernelLibrary,
    target: GpuTarget,
    problem: Problem,
    schedule: GemmSchedule | DirectSchedule,
    operands: Sequence[Value],
) -> Value:
    if problem.dtype != "float32" and problem.dtype not in target.half_types:
        raise UnsupportedError(f"{target.name} cannot load or store {problem.dtype}: use float32")
    nest = nest_of(problem)
    plan = (
        gemm_for(nest, target, schedule)
        if isinstance(schedule, GemmSchedule)
        else Direct(nest, schedule)
    )
    first, second, result = map(plan.width, (*nest.operands, nest.result))

    def emit(b: GpuBuilder, buffers: Sequence[Buffer]) -> None:
        output = Output(nest, buffers[-1], problem.epilogue, buffers[2:-1])
        if isinstance(plan, Gemm):
            emit_gemm(b, plan, buffers[:2], output)
        else:
            emit_direct(b, plan, buffers[:2], output)

    dispatch = conv_dispatch(problem, schedule, in_nest_order(problem, problem.operands))
    largest = max(spec.elements for spec in dispatch.operands)
    widths = (first, second, *(1 for _ in problem.extras), result)
    body = gpu_loops(target, math.prod(plan.grid.values()), plan.threads, largest, emit, widths)
    kernel = KernelDefinition((problem, schedule), dispatch, body)
    return library.launch(kernel, in_nest_order(problem, operands))


def gpu_loops(
    target: GpuTarget,
    workgroups: int,
    threads: int,
    largest_buffer: int,
    emit: Callable[[GpuBuilder, Sequence[Buffer]], None],
    widths: Sequence[int] = (),
) -> Loops:
    def body(buffers: list[Buffer]) -> None:
        b = GpuBuilder(threads, workgroups, largest_buffer)
        with b.when(b.less(b.workgroup, workgroups)):
            emit(b, buffers)

    return Loops(grid(workgroups), translation(target, threads), body, widths)
