"""Moves between registers, and between the kinds of address."""

import numpy as np

from stridewise.runtime_bench.simulator.decoder import (
    BITS,
    INTEGERS,
    Decoder,
    Run,
    instruction,
    width,
)
from stridewise.runtime_bench.simulator.floats import join, split
from stridewise.runtime_bench.simulator.lanes import UNSIGNED, Fault, uniform
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.operands import Group, Operand, Register
from stridewise.runtime_bench.simulator.spaces import WINDOW, WINDOWS

_SPACES = ("global", "const", "param", "local", "shared", "shared::cta")


@instruction("mov")
def _move(d: Decoder) -> Run:
    scalar = d.need("pred", *BITS, *INTEGERS, "f32", "f64")
    result, origin = d.exactly(2)
    if len(d.items(origin)) > 1:
        sources = [d.source(item, _part(scalar, origin, d)) for item in d.items(origin)]
        sink = d.sink(result, scalar)
        return lambda machine: sink(machine, join([source(machine) for source in sources]))
    if isinstance(result, Group) and len(result.items) > 1:
        source = d.source(origin, scalar)
        sinks = [d.sink(item, _part(scalar, result, d)) for item in result.items]

        def unpack(machine: Machine) -> None:
            for sink, part in zip(sinks, split(source(machine), len(sinks))):
                sink(machine, part)

        return unpack
    return _copy(d, scalar, result, d.items(origin)[0])


def _part(scalar: str, vector: Operand, d: Decoder) -> str:
    count = len(d.items(vector))
    if scalar not in BITS or count not in (2, 4) or width(scalar) < 8 * count:
        raise Fault(f"a .{scalar} has no {count} parts")
    return f"b{width(scalar) // count}"


def _copy(d: Decoder, scalar: str, result: Operand, origin: Operand) -> Run:
    bits = width(scalar)
    # Old code reads %tid and its like as 16 bits.
    source, to = d.source(origin, scalar, wider=bits == 16), d.register(result, bits).index
    d.op.writes.append(to)
    if isinstance(origin, Register) and origin.bits == bits and not origin.negated:
        index = origin.index

        def copy(machine: Machine) -> None:
            machine.move(to, machine.registers[index])
            if index in machine.unfenced:
                machine.unfenced.add(to)
            else:
                machine.unfenced.discard(to)

        return copy

    def constant(machine: Machine) -> None:
        machine.write(to, source(machine).view(UNSIGNED[bits]))
        # LLVM may set a constant after the wgmma.fence that the source has it before.
        machine.unfenced.discard(to)

    return constant


@instruction("cvta")
def _convert_address(d: Decoder) -> Run:
    sign, space = -1 if d.flag("to") else 1, d.need(*_SPACES).partition(":")[0]
    shift = uniform(sign * WINDOWS.get(space, 0), 64)
    return d.compute(lambda address: address + shift, *[d.need("u64")] * 2)


@instruction("isspacep")
def _is_in_space(d: Decoder) -> Run:
    space = d.need("global", "local", "shared", "shared::cta").partition(":")[0]
    windows = [start // WINDOW for name, start in WINDOWS.items() if space in (name, "global")]
    return d.compute(
        lambda address: np.isin(address // WINDOW, windows, invert=space == "global"), "pred", "u64"
    )
