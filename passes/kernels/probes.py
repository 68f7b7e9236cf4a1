"""Microbenchmark kernels that measure a device's peak flops, bandwidth and latency.

Each reads its loop count, mask and stride from a plan that the host fills in, before its loop
starts. So one binary serves a whole curve, and a loop holds little but what it measures.
"""

from collections.abc import Callable, Iterator

from iree.compiler.dialects import arith

from stridewise.core import probing
from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import I32
from stridewise.core.probing import ProbePlan
from stridewise.core.targets import Target
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import UNBOUNDED, Index
from stridewise.passes.ir.launch import Launch, flat_spec

PLAN = flat_spec("plan", len(ProbePlan._fields), I32)
_FMA_UNROLL = 8

# Builds a launch from a dispatch, its workgroup count, the threads in each, and its body's emitter.
Launching = Callable[[Dispatch, int, int, Callable[..., None]], Launch]


def read_plan(b: Builder, buffer: Buffer) -> ProbePlan[Index]:
    """Emit the loads of the plan that the host has written to `buffer`."""
    return ProbePlan(*(b.load_index(buffer, at) for at in range(PLAN.elements)))


def positions(
    b: Builder, plan: ProbePlan[Index], first: Index, carried: dict[int, Value]
) -> Iterator[Index]:
    """Emit a loop whose position steps by the plan's stride and wraps at its mask, and yield that.

    The loop also carries the caller's values in `carried`.
    """
    mask, stride = b.value(plan.mask), b.value(plan.stride)
    carried[-1] = Value(arith.andi(b.value(first), mask))
    for _ in b.loop(0, plan.turns, carried):
        at = carried[-1]
        yield b.variable(at, 0, UNBOUNDED)
        carried[-1] = Value(arith.andi(arith.addi(at, stride), mask))
    del carried[-1]


def fma_probe(launch: Launching, workgroups: int, threads: int, lanes: int, chains: int) -> Launch:
    """Return the kernel that measures peak FMA throughput.

    Each thread repeats `acc = acc * start[0] + start[1]` on `chains` independent accumulators.
    """
    workers = workgroups * threads

    def emit(b: Builder, plan: Buffer, start: Buffer, results: Buffer) -> None:
        factor, addend = (b.broadcast(b.load(start, at), lanes) for at in (0, 1))
        # Accumulators that started equal would be merged into one.
        accs = {chain: b.load(start, 2 + chain * lanes, lanes) for chain in range(chains)}
        for _ in b.loop(0, read_plan(b, plan).turns, accs):
            for chain in [*accs] * _FMA_UNROLL:
                accs[chain] = b.fma(accs[chain], factor, addend)
        for chain, value in accs.items():
            b.store(value, results, (chain * workers + b.workgroup * threads + b.thread) * lanes)

    elements = chains * workers * lanes
    operands = (PLAN, flat_spec("start", 2 + chains * lanes), flat_spec("sums", elements))
    dispatch = Dispatch(probing.FMA, "compute", flops=2 * _FMA_UNROLL * elements, operands=operands)
    return launch(dispatch, workgroups, threads, emit)


def chase_probe(launch: Launching, target: Target) -> Launch:
    """Return the kernel that measures latency: one thread chases pointers, a load at a time."""

    def emit(b: Builder, given: Buffer, links: Buffer, end: Buffer) -> None:
        plan = read_plan(b, given)
        carried = {0: b.value(plan.start)}
        for _ in b.loop(0, plan.turns, carried):
            at = b.variable(carried[0], 0, UNBOUNDED)
            for _ in range(probing.LINKS_PER_ITERATION):
                at = b.load_index(links, at)
            carried[0] = b.value(at)
        b.store(b.to_float(b.variable(carried[0], 0, UNBOUNDED)), end, 0)

    links = flat_spec("links", min(probing.largest_bytes(target) // 4, 2**25), I32)
    dispatch = Dispatch(probing.CHASE, "compute", operands=(PLAN, links, flat_spec("end", 1)))
    return launch(dispatch, 1, 1, emit)


def read_dispatch(target: Target, sums_each: int) -> Dispatch:
    """Describe the read bandwidth probe, each of whose workgroups stores `sums_each` totals."""
    chunk, workgroups, _ = probing.reading_of(target)
    data = flat_spec("data", probing.largest_bytes(target) // 4)
    totals = flat_spec("sums", workgroups * sums_each)
    return Dispatch(
        probing.READ, "compute", bytes=4 * chunk * workgroups, operands=(PLAN, data, totals)
    )


def copy_dispatch(target: Target) -> Dispatch:
    """Describe the copy bandwidth probe, whose two buffers each take half of the largest size."""
    buffers = (flat_spec(name, probing.largest_bytes(target) // 8) for name in ("data", "copy"))
    return Dispatch.over(probing.COPY, "copy", buffers)
