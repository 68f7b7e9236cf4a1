"""Microbenchmark kernels that measure a GPU's peak arithmetic rates, bandwidths and latency."""

import math
from collections.abc import Callable

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import F16
from stridewise.core.probing import (
    GPU_THREADS,
    MATRIX,
    SHARED,
    SHARED_ELEMENTS,
    largest_bytes,
    reading_of,
)
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.launch import Launch, flat_spec
from stridewise.passes.kernels import probes
from stridewise.passes.targets.gpu.builder import GpuBuilder, gpu_loops
from stridewise.passes.targets.gpu.matrix_units import Cooperative, MatrixUnit, matrix_unit

_VECTOR, _CHAINS = 4, 8


def gpu_probes(target: GpuTarget) -> list[Launch]:
    """Return the probes for FMAs, reads, copies, latency, shared memory and any MMA."""
    (chunk, readers, _), workgroups = reading_of(target), 16 * target.processors
    unit = matrix_unit(target, F16)

    def launch(
        dispatch: Dispatch, count: int, threads: int, emit: Callable[..., None], *widths: int
    ) -> Launch:
        largest = max(spec.elements for spec in dispatch.operands)
        body = gpu_loops(target, count, threads, largest, emit, widths)
        return Launch(dispatch.name, dispatch, body)

    def read(b: GpuBuilder, plan: Buffer, data: Buffer, results: Buffer) -> None:
        """Sum the data, of which the workgroups read interleaved chunks."""
        acc = {lane: b.constant(0) for lane in range(_VECTOR)}
        for at in probes.positions(
            b, probes.read_plan(b, plan), b.workgroup * (chunk // _VECTOR), acc
        ):
            for offset in range(0, chunk // _VECTOR, GPU_THREADS):
                for lane, value in enumerate(b.read(data, (at + b.thread + offset) * _VECTOR)):
                    acc[lane] = b.add(acc[lane], value)
        b.write([*acc.values()], results, (b.workgroup * GPU_THREADS + b.thread) * _VECTOR)

    def copy(b: GpuBuilder, source: Buffer, written: Buffer) -> None:
        first = b.workgroup * chunk + b.thread * _VECTOR
        places = [first + at for at in range(0, chunk, GPU_THREADS * _VECTOR)]
        for at, values in [(at, b.read(source, at)) for at in places]:
            b.write(values, written, at)

    def share(b: GpuBuilder, plan: Buffer, data: Buffer, results: Buffer) -> None:
        shared, thread = b.shared(SHARED_ELEMENTS), b.thread
        for offset in range(0, SHARED_ELEMENTS, GPU_THREADS):
            b.store(b.load(data, thread + offset), shared, thread + offset)
        b.barrier()
        acc = {chain: b.constant(0) for chain in range(_CHAINS)}
        for at in probes.positions(b, probes.read_plan(b, plan), 0, acc):
            for chain in range(_CHAINS):
                acc[chain] = b.add(acc[chain], b.load(shared, at + thread + chain * GPU_THREADS))
        for chain, value in acc.items():
            b.store(value, results, (chain * workgroups + b.workgroup) * GPU_THREADS + thread)

    totals = flat_spec("sums", _CHAINS * workgroups * GPU_THREADS)
    operands = (probes.PLAN, flat_spec("data", SHARED_ELEMENTS), totals)
    sharing = Dispatch(SHARED, "compute", bytes=totals.nbytes, operands=operands)
    reading = probes.read_dispatch(target, GPU_THREADS * _VECTOR)
    copiers = largest_bytes(target) // 8 // chunk
    return [
        probes.fma_probe(launch, workgroups, GPU_THREADS, 1, _CHAINS),
        launch(reading, readers, GPU_THREADS, read, 1, _VECTOR, _VECTOR),
        launch(probes.copy_dispatch(target), copiers, GPU_THREADS, copy, _VECTOR, _VECTOR),
        probes.chase_probe(launch, target),
        launch(sharing, workgroups, GPU_THREADS, share),
        *([_matrix_probe(launch, unit, workgroups)] if unit else []),
    ]


def _matrix_probe(launch: Callable[..., Launch], unit: MatrixUnit, workgroups: int) -> Launch:
    """Return a probe in which each subgroup repeats one MMA on independent accumulators."""
    held, workers = math.prod(unit.sides) // unit.lanes, workgroups * GPU_THREADS

    def multiply(b: GpuBuilder, plan: Buffer, data: Buffer, results: Buffer) -> None:
        (raw,) = b.read_stored(data, b.thread)
        first, second = ([raw] * len(unit.operand(side, 0)) for side in (0, 1))
        # Accumulators that started equal would be merged into one.
        acc = {at: b.constant(at) for at in range(_CHAINS * held)}
        for _ in b.loop(0, probes.read_plan(b, plan).turns, acc):
            for block in (range(at, at + held) for at in range(0, _CHAINS * held, held)):
                acc |= zip(block, unit.multiply(b, first, second, [acc[at] for at in block]))
        for at, value in acc.items():
            b.store(value, results, at * workers + b.workgroup * GPU_THREADS + b.thread)

    def cooperate(b: GpuBuilder, plan: Buffer, data: Buffer, results: Buffer) -> None:
        """Do the same with opaque matrices, which come from shared memory and go back there."""
        assert isinstance(unit, Cooperative)
        factors, sums = b.shared(2 * GPU_THREADS, F16), b.shared(held * GPU_THREADS)
        for at in b.thread, b.thread + GPU_THREADS:
            b.write_stored(b.read_stored(data, b.thread)[0], factors, at)
        b.barrier()
        first, second = (unit.load(b, side, factors, 0, (unit.depth, 1)) for side in (0, 1))
        acc = {chain: unit.filled(b, chain)[0] for chain in range(_CHAINS)}
        for _ in b.loop(0, probes.read_plan(b, plan).turns, acc):
            acc |= {at: unit.multiply(b, first, second, [each])[0] for at, each in acc.items()}
        for chain, each in acc.items():
            unit.store(b, [each], sums, b.thread // unit.lanes * held * unit.lanes, unit.sides[1])
            b.barrier()
            for n in range(held):
                at = (chain * held + n) * workers + b.workgroup * GPU_THREADS + b.thread
                b.store(b.load(sums, n * GPU_THREADS + b.thread), results, at)
            b.barrier()

    totals = flat_spec("sums", _CHAINS * held * workers)
    operands = (probes.PLAN, flat_spec("data", GPU_THREADS, F16), totals)
    dispatch = Dispatch(
        MATRIX, "compute", flops=2 * unit.depth * totals.elements, operands=operands
    )
    emit = cooperate if isinstance(unit, Cooperative) else multiply
    return launch(dispatch, workgroups, GPU_THREADS, emit)
