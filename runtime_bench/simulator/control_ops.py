"""The instructions for branches, exits, barriers and fences."""

import numpy as np

from stridewise.runtime_bench.simulator import decoder
from stridewise.runtime_bench.simulator.decoder import Action, Barrier, Decoder, Exit, Jump, Run
from stridewise.runtime_bench.simulator.lanes import WARP, WARPGROUP, Fault, expand, forbid
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.memory_ops import SCOPES, SHARED
from stridewise.runtime_bench.simulator.operands import Label, Operand
from stridewise.runtime_bench.simulator.warp_ops import members


def _label(operand: Operand) -> Label:
    if not isinstance(operand, Label):
        raise Fault("expected a label as an operand")
    return operand


@decoder.instruction("bra")
def _branch(d: Decoder) -> Action:
    d.flag("uni")
    return Jump((_label(d.exactly(1)[0]).position,))


@decoder.instruction("brx")
def _indexed_branch(d: Decoder) -> Action:
    d.need("idx")
    d.flag("uni")
    index, table = d.exactly(2)
    return Jump(tuple(label.position for label in _label(table).table), d.source(index, "u32"))


@decoder.instruction("ret", "exit")
def _exit(d: Decoder) -> Action:
    d.flag("uni")
    d.exactly(0)
    return Exit()


@decoder.instruction("trap")
def _trap(d: Decoder) -> Run:
    def run(machine: Machine) -> None:
        raise Fault("the kernel trapped")

    return run


@decoder.instruction("bar", "barrier")
def _barrier(d: Decoder) -> Action:
    if d.name == "bar" and d.flag("warp"):
        d.need("sync")
        lanes = members(d, d.exactly(1)[0])

        def sync(machine: Machine) -> None:
            lanes(machine)
            machine.clocks.sync_warps(machine.mask)

        return sync
    d.flag("cta")
    form = d.need("sync", "arrive", "red")
    if d.name == "bar" or d.flag("aligned"):
        d.gather(WARP)
    if form == "red":
        return _reducing_barrier(d)
    number, *count = d.exactly(2 if form == "arrive" or len(d.operands) > 1 else 1)
    counted = d.source(count[0], "u32") if count else None
    return Barrier(d.source(number, "u32"), counted, waits=form == "sync")


def _reducing_barrier(d: Decoder) -> Run:
    how = d.need("popc", "and", "or")
    scalar = d.need("u32" if how == "popc" else "pred")
    result, number, vote = d.exactly(3)
    d.source(number, "u32")
    source, sink = d.source(vote, "pred"), d.sink(result, scalar)
    d.op.waits_for = lambda m: m.active & (m.live & ~m.active).any(axis=1, keepdims=True)

    def run(machine: Machine) -> None:
        here, threads = expand(machine.active, machine.shape), np.prod(machine.batch.block)
        whole = here.sum(axis=1, keepdims=True) == threads
        forbid(~whole, here, "waits at a barrier that some threads never reach")
        machine.clocks.sync_blocks(whole[:, 0])
        votes = (source(machine) & here).sum(axis=1, keepdims=True, dtype=np.uint32)
        sink(machine, {"popc": votes, "and": votes == threads, "or": votes > 0}[how])

    return run


@decoder.instruction("fence", "membar")
def _fence(d: Decoder) -> Run:
    d.exactly(0)
    if d.flag("proxy"):
        d.need("async")
        d.since(90)
        if d.take("global", *SHARED) == "global":
            return lambda machine: None
        return lambda machine: machine.clocks.fence_proxy(machine.mask)
    d.take("sc", "acq_rel", "acquire", "release")
    if d.need(*SCOPES, "gl") == "cta":
        return lambda machine: None

    def run(machine: Machine) -> None:
        machine.clocks.release(machine.mask)
        machine.clocks.acquire(machine.mask)

    return run


@decoder.instruction("nanosleep")
def _sleep(d: Decoder) -> Run:
    d.source(d.exactly(1)[0], d.need("u32"))

    def run(machine: Machine) -> None:
        machine.polled = True

    return run


@decoder.instruction("setmaxnreg")
def _share_registers(d: Decoder) -> Run:
    d.need("inc", "dec")
    d.sync_aligned(WARPGROUP)
    d.need("u32")
    d.since(90)
    if d.constant(d.exactly(1)[0]) not in range(24, 257, 8):
        raise Fault("the count of registers must be a multiple of 8 from 24 to 256")
    return lambda machine: machine.align(WARPGROUP)


@decoder.instruction("griddepcontrol")
def _order_grids(d: Decoder) -> Run:
    """Decode griddepcontrol. Simulated launches never overlap, so a wait is only noted."""
    waits = d.need("wait", "launch_dependents") == "wait"
    d.since(90)

    def run(machine: Machine) -> None:
        if waits and machine.is_early is not None:
            left = machine.is_early & ~machine.active
            machine.is_early = left if left.any() else None

    return run
