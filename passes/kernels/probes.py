"""Kernels that find a device's ceilings.

Each reads its loop count, mask and stride from a plan that the host fills in, before its loop
starts. So one binary serves a whole curve, and a loop holds little but what it measures.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from iree.compiler.dialects import arith

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import Buffer, Builder, Value
from stridewise.passes.kernels.cpu.launches import cpu_loops
from stridewise.passes.kernels.cpu.view import CpuBuilder
from stridewise.passes.kernels.gpu.builder import GpuBuilder
from stridewise.passes.kernels.gpu.launches import gpu_loops
from stridewise.passes.kernels.index import UNBOUNDED, Index
from stridewise.passes.kernels.library import KernelDefinition, flat_spec
from stridewise.passes.probing import (
    CHASE,
    COPY,
    CPU_STREAMS,
    FMA,
    GPU_THREADS,
    LINKS_IN_A_TURN,
    READ,
    SHARED,
    SHARED_ELEMENTS,
    Plan,
    chunk_elements,
    largest_bytes,
    readers,
)
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import CpuTarget, GpuTarget, Target

_PLAN = flat_spec("plan", len(Plan._fields), "int32")
_GPU_VECTOR = 4
_FMA_UNROLL = 8
_CPU_CHAINS = 8
_COPIED_BY_A_CPU_WORKGROUP = 2**18


def probe_kernels(target: Target) -> list[KernelDefinition]:
    """A dispatch's `flops` and `bytes` are those of one turn of its loop."""
    common = [_fma(target), _read(target), _copy(target), _chase(target)]
    return [*common, _shared(target)] if isinstance(target, GpuTarget) else common


def _kernel(
    target: Target,
    dispatch: Dispatch,
    workgroups: int,
    emit: Callable[..., None],
    widths: Sequence[int] = (),
    threads: int = GPU_THREADS,
) -> KernelDefinition:
    """`emit` takes a builder, the workgroup, the thread in it, and then the buffers."""
    if isinstance(target, CpuTarget):
        body = cpu_loops(
            target, workgroups, lambda b, *x: emit(b, b.workgroup_id(workgroups), 0, *x)
        )
    else:
        largest = max(spec.elements for spec in dispatch.operands)
        body = gpu_loops(
            target,
            workgroups,
            threads,
            largest,
            lambda b, x: emit(b, b.workgroup, b.thread, *x),
            widths,
        )
    return KernelDefinition(dispatch.name, dispatch, body)


def _plan(b: Builder, buffer: Buffer) -> Plan[Index]:
    return Plan(*(b.load_index(buffer, at) for at in range(_PLAN.elements)))


def _positions(
    b: Builder, plan: Plan[Index], first: Index, sums: dict[int, Value]
) -> Iterator[Index]:
    """A loop that steps by the stride, and wraps around at the mask."""
    mask, stride = b.value(plan.mask), b.value(plan.stride)
    sums[-1] = arith.andi(b.value(first), mask)
    for _ in b.loop(0, plan.turns, sums):
        at = sums[-1]
        yield b.variable(at, 0, UNBOUNDED)
        sums[-1] = arith.andi(arith.addi(at, stride), mask)
    del sums[-1]


def _fma(target: Target) -> KernelDefinition:
    """Each of a worker's independent sums becomes `sum * start[0] + start[1]`, again and again."""
    if isinstance(target, CpuTarget):
        lanes, chains, threads = target.lanes, target.registers * 3 // 4, 1
        workgroups = 16 * target.cores
    else:
        lanes, chains, threads, workgroups = 1, 8, GPU_THREADS, 16 * target.processors
    workers = workgroups * threads

    def emit(b: Builder, workgroup: Index, thread: Index, *buffers: Buffer) -> None:
        plan, start, results = buffers
        factor, addend = (b.broadcast(b.load(start, at), lanes) for at in (0, 1))
        # Sums that started equal would be merged into one.
        sums = {chain: b.load(start, 2 + chain * lanes, lanes) for chain in range(chains)}
        for _ in b.loop(0, _plan(b, plan).turns, sums):
            for chain in [*sums] * _FMA_UNROLL:
                sums[chain] = b.fma(sums[chain], factor, addend)
        for chain, value in sums.items():
            b.store(value, results, (chain * workers + workgroup * threads + thread) * lanes)

    elements = chains * workers * lanes
    operands = (_PLAN, flat_spec("start", 2 + chains * lanes), flat_spec("sums", elements))
    dispatch = Dispatch(FMA, "compute", flops=2 * _FMA_UNROLL * elements, operands=operands)
    return _kernel(target, dispatch, workgroups, emit)


def _read(target: Target) -> KernelDefinition:
    """A CPU's threads each go round parts of their own. A GPU's workgroups interleave."""
    chunk, workgroups = chunk_elements(target), readers(target)

    def on_cpu(b: CpuBuilder, workgroup: Index, _: Index, *buffers: Buffer) -> None:
        plan, data, results = _plan(b, buffers[0]), *buffers[1:]
        starts = [b.times(workgroup * CPU_STREAMS + n, plan.start) for n in range(CPU_STREAMS)]
        places = list(itertools.product(starts, range(0, chunk // CPU_STREAMS, b.lanes)))
        sums = {chain: b.constant(0, b.lanes) for chain in range(_CPU_CHAINS)}
        for at in _positions(b, plan, 0, sums):
            for number, (start, offset) in enumerate(places):
                chain = number % _CPU_CHAINS
                sums[chain] = b.add(sums[chain], b.load(data, start + at + offset, b.lanes))
        for chain, value in sums.items():
            b.store(value, results, (workgroup * _CPU_CHAINS + chain) * b.lanes)

    def on_gpu(b: GpuBuilder, workgroup: Index, thread: Index, *buffers: Buffer) -> None:
        plan, data, results = _plan(b, buffers[0]), *buffers[1:]
        sums = {lane: b.constant(0) for lane in range(_GPU_VECTOR)}
        for at in _positions(b, plan, workgroup * (chunk // _GPU_VECTOR), sums):
            for offset in range(0, chunk // _GPU_VECTOR, GPU_THREADS):
                for lane, value in enumerate(b.read(data, (at + thread + offset) * _GPU_VECTOR)):
                    sums[lane] = b.add(sums[lane], value)
        b.write([*sums.values()], results, (workgroup * GPU_THREADS + thread) * _GPU_VECTOR)

    each = (
        _CPU_CHAINS * target.lanes if isinstance(target, CpuTarget) else GPU_THREADS * _GPU_VECTOR
    )
    operands = (_PLAN, _data(target), flat_spec("sums", workgroups * each))
    dispatch = Dispatch(READ, "compute", bytes=4 * chunk * workgroups, operands=operands)
    emit = on_cpu if isinstance(target, CpuTarget) else on_gpu
    return _kernel(target, dispatch, workgroups, emit, (1, _GPU_VECTOR, _GPU_VECTOR))


def _shared(target: GpuTarget) -> KernelDefinition:
    workgroups, loads = 16 * target.processors, 8

    def emit(b: GpuBuilder, workgroup: Index, thread: Index, *buffers: Buffer) -> None:
        plan, data, results = _plan(b, buffers[0]), *buffers[1:]
        shared = b.shared(SHARED_ELEMENTS)
        for offset in range(0, SHARED_ELEMENTS, GPU_THREADS):
            b.store(b.load(data, thread + offset), shared, thread + offset)
        b.barrier()
        sums = {chain: b.constant(0) for chain in range(loads)}
        for at in _positions(b, plan, 0, sums):
            for chain in range(loads):
                sums[chain] = b.add(sums[chain], b.load(shared, at + thread + chain * GPU_THREADS))
        for chain, value in sums.items():
            b.store(value, results, (chain * workgroups + workgroup) * GPU_THREADS + thread)

    elements = loads * workgroups * GPU_THREADS
    operands = (_PLAN, flat_spec("data", SHARED_ELEMENTS), flat_spec("sums", elements))
    dispatch = Dispatch(SHARED, "compute", bytes=4 * elements, operands=operands)
    return _kernel(target, dispatch, workgroups, emit)


def _copy(target: Target) -> KernelDefinition:
    elements = _data(target).elements // 2
    each = _COPIED_BY_A_CPU_WORKGROUP if isinstance(target, CpuTarget) else chunk_elements(target)

    def on_cpu(b: CpuBuilder, workgroup: Index, _: Index, source: Buffer, copy: Buffer) -> None:
        for at in b.loop(workgroup * each, (workgroup + 1) * each, step=4 * b.lanes):
            for offset in range(0, 4 * b.lanes, b.lanes):
                b.stream(b.load(source, at + offset, b.lanes), copy.memref, at + offset)

    def on_gpu(
        b: GpuBuilder, workgroup: Index, thread: Index, source: Buffer, copy: Buffer
    ) -> None:
        first, step = workgroup * each + thread * _GPU_VECTOR, GPU_THREADS * _GPU_VECTOR
        read = [(first + at, b.read(source, first + at)) for at in range(0, each, step)]
        for at, values in read:
            b.write(values, copy, at)

    operands = (flat_spec("data", elements), flat_spec("copy", elements))
    dispatch = Dispatch(COPY, "copy", bytes=8 * elements, operands=operands)
    emit = on_cpu if isinstance(target, CpuTarget) else on_gpu
    return _kernel(target, dispatch, elements // each, emit, (_GPU_VECTOR, _GPU_VECTOR))


def _chase(target: Target) -> KernelDefinition:
    """One thread follows links, so each load waits for the one before it."""

    def emit(b: Builder, _: Index, __: Index, *buffers: Buffer) -> None:
        plan, links, end = _plan(b, buffers[0]), *buffers[1:]
        carried = {0: b.value(plan.start)}
        for _ in b.loop(0, plan.turns, carried):
            at = b.variable(carried[0], 0, UNBOUNDED)
            for _ in range(LINKS_IN_A_TURN):
                at = b.load_index(links, at)
            carried[0] = b.value(at)
        b.store(b.to_float(b.variable(carried[0], 0, UNBOUNDED)), end, 0)

    links = flat_spec("links", min(_data(target).elements, 2**25), "int32")
    dispatch = Dispatch(CHASE, "compute", operands=(_PLAN, links, flat_spec("end", 1)))
    return _kernel(target, dispatch, 1, emit, threads=1)


def _data(target: Target) -> TensorSpec:
    return flat_spec("data", largest_bytes(target) // 4)
