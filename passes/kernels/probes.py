"""Kernels that find a device's ceilings."""

from collections.abc import Sequence

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import Buffer, Builder
from stridewise.passes.kernels.cpu.launches import cpu_loops
from stridewise.passes.kernels.cpu.view import CpuBuilder
from stridewise.passes.kernels.gpu.builder import GpuBuilder
from stridewise.passes.kernels.gpu.launches import gpu_loops
from stridewise.passes.kernels.index import Index
from stridewise.passes.kernels.library import KernelDefinition, flat_spec
from stridewise.passes.targets import CpuTarget, Target

_GPU_THREADS = 128
_UNROLL = 8


def fma_kernel(target: Target, turns: int) -> KernelDefinition:
    """Each of a worker's independent sums becomes `sum * input[0] + input[1]`, again and again."""
    if isinstance(target, CpuTarget):
        lanes, chains, workers = target.lanes, target.registers * 3 // 4, 16 * target.cores
    else:
        lanes, chains, workers = 1, 8, 16 * target.processors * _GPU_THREADS

    def emit(b: Builder, worker: Index, source: Buffer, results: Buffer) -> None:
        factor, addend = (b.broadcast(b.load(source, at), lanes) for at in (0, 1))
        # Sums that started equal would be merged into one.
        sums = {chain: b.load(source, 2 + chain * lanes, lanes) for chain in range(chains)}
        for _ in b.loop(turns, carried=sums):
            for chain in [*sums] * _UNROLL:
                sums[chain] = b.fma(sums[chain], factor, addend)
        for chain, value in sums.items():
            b.store(value, results, (chain * workers + worker) * lanes)

    def on_cpu(b: CpuBuilder, *buffers: Buffer) -> None:
        emit(b, b.workgroup_id(workers), *buffers)

    def on_gpu(b: GpuBuilder, buffers: Sequence[Buffer]) -> None:
        emit(b, b.workgroup * _GPU_THREADS + b.thread, *buffers)

    elements = chains * workers * lanes
    operands = (flat_spec("start", 2 + chains * lanes), flat_spec("sums", elements))
    dispatch = Dispatch(
        "fma_peak", "compute", flops=2 * turns * _UNROLL * elements, operands=operands
    )
    if isinstance(target, CpuTarget):
        body = cpu_loops(target, workers, on_cpu)
    else:
        body = gpu_loops(target, workers // _GPU_THREADS, _GPU_THREADS, elements, on_gpu)
    return KernelDefinition(("fma", turns), dispatch, body)
