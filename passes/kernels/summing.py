"""Adds up the parts of a split reduction, for every target."""

from collections.abc import Sequence

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import Buffer, Builder, Value
from stridewise.passes.kernels.cpu.launches import cpu_loops
from stridewise.passes.kernels.cpu.view import CpuBuilder
from stridewise.passes.kernels.gpu.builder import GpuBuilder
from stridewise.passes.kernels.gpu.launches import gpu_loops
from stridewise.passes.kernels.index import Index, ceil_div
from stridewise.passes.kernels.launches import partial_sums
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary
from stridewise.passes.kernels.problem import Problem
from stridewise.passes.targets import CpuTarget

_CPU_STRETCH, _GPU_THREADS = 8192, 128


def launch_sum(library: KernelLibrary, problem: Problem, splits: int, parts: Value) -> Value:
    target, elements = library.target, problem.result.elements

    def add_up(b: Builder, buffers: Sequence[Buffer], at: Index, lanes: int, count: Index) -> None:
        source, total = buffers
        sums = {0: b.constant(0, lanes)}
        with b.carrying(0, splits, sums) as split:
            sums[0] = b.add(sums[0], b.load(source, split * elements + at, lanes, count))
        b.store(sums[0], total, at, count)

    def on_cpu(b: CpuBuilder, *buffers: Buffer) -> None:
        first = b.workgroup_id(ceil_div(elements, _CPU_STRETCH)) * _CPU_STRETCH
        for start, count in b.pieces(b.min(_CPU_STRETCH, elements - first), b.lanes):
            add_up(b, buffers, first + start, b.lanes, count)

    def on_gpu(b: GpuBuilder, buffers: Sequence[Buffer]) -> None:
        at = b.workgroup * _GPU_THREADS + b.thread
        with b.when(b.less(at, elements)):
            add_up(b, buffers, at, 1, 1)

    if isinstance(target, CpuTarget):
        body = cpu_loops(target, ceil_div(elements, _CPU_STRETCH), on_cpu)
    else:
        workgroups = ceil_div(elements, _GPU_THREADS)
        body = gpu_loops(target, workgroups, _GPU_THREADS, splits * elements, on_gpu)
    operands = (partial_sums(problem, splits), problem.result)
    moved = sum(spec.nbytes for spec in operands)
    dispatch = Dispatch("sum_splits", "compute", bytes=moved, operands=operands)
    return library.launch(KernelDefinition(operands, dispatch, body), [parts])
