"""The instructions by which the lanes of a warp exchange values."""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator.bit_ops import LOGIC, bit_length
from stridewise.runtime_bench.simulator.decoder import Decoder, Run, Sink, Source, instruction
from stridewise.runtime_bench.simulator.float_ops import extreme
from stridewise.runtime_bench.simulator.lanes import (
    WARP,
    Array,
    ballot,
    by_warp,
    expand,
    forbid,
    uniform,
)
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.operands import Operand

_ALL_LANES = 0xFFFFFFFF
_LANES = np.arange(WARP, dtype=np.uint32)
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}


def members(d: Decoder, operand: Operand) -> Source:
    """Decode a member mask, and make the instruction wait for the lanes that it names.

    Return a closure that gives, for each thread, the lanes of its mask that are still running.
    """
    named = d.source(operand, "b32")

    def waits_for(machine: Machine) -> Array:
        here = machine.active
        absent = ballot(machine.live & ~here, machine.threads)
        return np.asarray(here & (named(machine) & absent != 0))

    def lanes(machine: Machine) -> Array:
        wanted = named(machine)
        if machine.mask is None and wanted.size == 1 and wanted.item() == _ALL_LANES:
            return wanted
        outside = wanted >> machine.batch.lane & 1 == 0
        forbid(outside, machine.mask, "a thread is not in its own member mask")
        forbid(waits_for(machine), None, "a thread of the member mask skips the instruction")
        return np.asarray(wanted & ballot(machine.active, machine.threads))

    d.op.waits_for = waits_for
    return lanes


def _results(d: Decoder, operand: Operand) -> tuple[Sink, Sink]:
    """Return the sinks of a result `d|p`: the value, and the optional predicate."""
    value, predicate = (*d.items(operand), None)[:2]
    return d.sink(value, "b32"), d.sink(predicate, "pred")


@instruction("shfl")
def _shuffle(d: Decoder) -> Run:
    d.need("sync")
    mode, scalar = d.need("up", "down", "bfly", "idx"), d.need("b32")
    result, *operands, mask = d.exactly(5)
    value, step, bounds = (d.source(operand, scalar) for operand in operands)
    lanes, (sink, in_range) = members(d, mask), _results(d, result)

    def run(machine: Machine) -> None:
        thread, present = machine.batch.thread, lanes(machine)
        lane, by, limits = thread & 31, step(machine) & 31, bounds(machine).astype(np.int64)
        segment = limits >> 8 & 31
        first = lane & segment
        last = first | limits & 31 & ~segment
        if mode == "up":
            origin = lane - by
        elif mode == "down":
            origin = lane + by
        else:
            origin = lane ^ by if mode == "bfly" else first | by & ~segment
        valid = origin >= last if mode == "up" else origin <= last
        origin = np.where(valid, origin, lane)
        values, places = value(machine), thread - lane + origin
        if values.shape[1] > 1 and len(places) == 1:
            values = values.take(places[0], axis=1)
        elif values.shape[1] > 1:
            values = np.take_along_axis(expand(values, places.shape), places, axis=1)
        if present.size > 1:
            # The value read from an inactive lane is undefined.
            values = np.where(present >> origin & 1, values, uniform(-1, 32))
        sink(machine, values)
        in_range(machine, valid)

    return run


@instruction("vote")
def _vote(d: Decoder) -> Run:
    d.need("sync")
    mode = d.need("all", "any", "uni", "ballot")
    scalar = d.need("b32" if mode == "ballot" else "pred")
    result, condition, mask = d.exactly(3)
    source, lanes, sink = d.source(condition, "pred"), members(d, mask), d.sink(result, scalar)

    def run(machine: Machine) -> None:
        present = lanes(machine)
        votes = ballot(source(machine), machine.threads) & present
        every, some = votes == present, votes != 0
        sink(machine, {"ballot": votes, "all": every, "any": some, "uni": every | ~some}[mode])

    return run


@instruction("activemask")
def _active_mask(d: Decoder) -> Run:
    sink = d.sink(d.exactly(1)[0], d.need("b32"))
    return lambda machine: sink(machine, ballot(machine.active, machine.threads))


def _of_each_lane(machine: Machine, values: Array) -> Array:
    """Return, for each thread, the values of all its warp's lanes along a new last axis."""
    return by_warp(values, machine.threads).repeat(WARP, axis=1)


@instruction("redux")
def _reduce(d: Decoder) -> Run:
    d.need("sync")
    d.since(80)
    name = d.need(*_REDUCTIONS)
    scalar = d.need("u32", "s32") if name in ("add", "min", "max") else d.need("b32")
    result, operand, mask = d.exactly(3)
    source, lanes, sink = d.source(operand, scalar), members(d, mask), d.sink(result, scalar)
    reduce: Callable[..., Array] = _REDUCTIONS[name].reduce

    def run(machine: Machine) -> None:
        present, values = lanes(machine), source(machine)
        if present.size == 1:
            total = reduce(by_warp(values, machine.threads), axis=2, dtype=values.dtype)
            sink(machine, total.repeat(WARP, axis=1))
            return
        limits = np.iinfo(values.dtype)
        neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)
        counted = present[:, :, None] >> _LANES & 1
        terms = np.where(counted, _of_each_lane(machine, values), values.dtype.type(neutral))
        sink(machine, reduce(terms, axis=2, dtype=values.dtype))

    return run


@instruction("redux", having=("f32",))
def _reduce_floats(d: Decoder) -> Run:
    d.need("sync")
    d.since(100)
    smaller, magnitudes, keeps_nan = d.need("min", "max") == "min", d.flag("abs"), d.flag("NaN")
    scalar, (result, operand, mask) = d.need("f32"), d.exactly(3)
    source, lanes, sink = d.source(operand, scalar), members(d, mask), d.sink(result, scalar)

    def run(machine: Machine) -> None:
        own = np.abs(source(machine)) if magnitudes else source(machine)
        counted = lanes(machine)[:, :, None] >> _LANES & 1
        terms = np.where(counted, _of_each_lane(machine, own), own[:, :, None])
        while terms.shape[2] > 1:
            terms = extreme(terms[:, :, ::2], terms[:, :, 1::2], smaller, keeps_nan)
        sink(machine, terms[:, :, 0])

    return run


@instruction("match")
def _match(d: Decoder) -> Run:
    d.need("sync")
    every, scalar = d.need("any", "all") == "all", d.need("b32", "b64")
    result, operand, mask = d.exactly(3)
    source, lanes, (sink, agreed) = d.source(operand, scalar), members(d, mask), _results(d, result)

    def run(machine: Machine) -> None:
        present, values = lanes(machine), source(machine)
        equal = _of_each_lane(machine, values) == values[:, :, None]
        alike = np.packbits(equal, axis=2, bitorder="little").view("<u4")[:, :, 0] & present
        sink(machine, alike * (alike == present) if every else alike)
        agreed(machine, alike == present)

    return run


@instruction("elect")
def _elect(d: Decoder) -> Run:
    d.need("sync")
    d.since(90)
    result, mask = d.exactly(2)
    lanes, (sink, chosen) = members(d, mask), _results(d, result)

    def run(machine: Machine) -> None:
        present = lanes(machine)
        leader = bit_length(present & -present) - 1
        sink(machine, leader)
        chosen(machine, machine.batch.lane == leader)

    return run
