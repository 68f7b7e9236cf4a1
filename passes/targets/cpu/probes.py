"""The microbenchmark kernels that measure a CPU's roofline ceilings."""

import itertools
from collections.abc import Callable

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import I8, I32, U8
from stridewise.core.probing import CPU_STREAMS, DOT, largest_bytes, reading_of
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.launch import Launch, flat_spec
from stridewise.passes.kernels import probes
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.pairs import dot

_CHAINS, _DOT_UNROLL = 8, 4
_COPIED_BY_A_WORKGROUP = 2**18


def cpu_probes(target: CpuTarget) -> list[Launch]:
    """Return the probes for peak arithmetic, read bandwidth, copy bandwidth and load latency."""
    (chunk, readers, _), lanes, each = reading_of(target), target.lanes, _COPIED_BY_A_WORKGROUP

    def launch(dispatch: Dispatch, workgroups: int, _: int, emit: Callable[..., None]) -> Launch:
        return Launch(dispatch.name, dispatch, cpu_loops(target, workgroups, emit))

    def read(b: CpuBuilder, given: Buffer, data: Buffer, results: Buffer) -> None:
        """Emit the read probe, in which each thread cycles through its own parts of the data."""
        plan = probes.read_plan(b, given)
        starts = [b.times(b.workgroup * CPU_STREAMS + n, plan.start) for n in range(CPU_STREAMS)]
        places = list(itertools.product(starts, range(0, chunk // CPU_STREAMS, lanes)))
        acc = {chain: b.constant(0, lanes) for chain in range(_CHAINS)}
        for at in probes.positions(b, plan, 0, acc):
            for chain, (start, offset) in zip(itertools.cycle(range(_CHAINS)), places):
                acc[chain] = b.add(acc[chain], b.load(data, start + at + offset, lanes))
        for chain, value in acc.items():
            b.store(value, results, (b.workgroup * _CHAINS + chain) * lanes)

    def copy(b: CpuBuilder, source: Buffer, written: Buffer) -> None:
        for at in b.loop(b.workgroup * each, (b.workgroup + 1) * each, step=4 * lanes):
            for offset in range(0, 4 * lanes, lanes):
                b.stream(b.load(source, at + offset, lanes), written.memref, at + offset)

    return [
        probes.fma_probe(launch, 16 * target.cores, 1, lanes, target.registers * 3 // 4),
        launch(probes.read_dispatch(target, _CHAINS * lanes), readers, 1, read),
        launch(probes.copy_dispatch(target), largest_bytes(target) // 8 // each, 1, copy),
        probes.chase_probe(launch, target),
        _dot_probe(target),
    ]


def _dot_probe(target: CpuTarget) -> Launch:
    """Return the probe that repeats the fastest products of bytes that any kernel here may use."""
    has_quads = target.has_integer_dot or target.has_sdot
    members, chains = 4 if has_quads else 2, target.registers * 5 // 8
    dtypes = I8 if target.has_sdot else U8, I8
    workgroups, lanes = 16 * target.cores, target.lanes

    def emit(b: CpuBuilder, plan: Buffer, start: Buffer, results: Buffer) -> None:
        # Accumulators that started equal would be merged into one.
        acc = {chain: b.load(start, chain * lanes, lanes) for chain in range(chains)}
        first, second = acc[0], acc[1]
        for _ in b.loop(0, probes.read_plan(b, plan).turns, acc):
            for chain in [*acc] * _DOT_UNROLL:
                # Plain ops on the same operands would leave the loop.
                own = first if has_quads else acc[chain]
                acc[chain] = dot(b, target, dtypes, members, own, second, acc[chain])
        for chain, value in acc.items():
            b.store(value, results, (b.workgroup * chains + chain) * lanes)

    sums = flat_spec("sums", workgroups * chains * lanes, I32)
    operands = probes.PLAN, flat_spec("start", chains * lanes, I32), sums
    dispatch = Dispatch(
        DOT, "compute", flops=2 * members * _DOT_UNROLL * sums.elements, operands=operands
    )
    return Launch(DOT, dispatch, cpu_loops(target, workgroups, emit))
