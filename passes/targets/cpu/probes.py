"""The microbenchmark kernels that measure a CPU's roofline ceilings."""

import itertools
from collections.abc import Callable

from stridewise.core.artifact import Dispatch
from stridewise.core.probing import CPU_STREAMS, largest_bytes, reading_of
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.launch import Launch
from stridewise.passes.kernels import probes
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops

_CHAINS = 8
_COPIED_BY_A_WORKGROUP = 2**18


def cpu_probes(target: CpuTarget) -> list[Launch]:
    """Return the probes for peak FMA rate, read bandwidth, copy bandwidth and load latency."""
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
    ]
