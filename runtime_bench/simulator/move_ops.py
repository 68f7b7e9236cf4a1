"""The mov instruction, and the address-space instructions cvta and isspacep.

A mov only renames bits, and ptxas removes those that LLVM puts around a wgmma in flight. So it
passes on the wgmma's hold on a register, and the lack of a wgmma.fence, without raising.
"""

import numpy as np

from stridewise.runtime_bench.simulator import decoder
from stridewise.runtime_bench.simulator.decoder import Decoder, Run
from stridewise.runtime_bench.simulator.lanes import UNSIGNED, Array, Fault, join, split, uniform
from stridewise.runtime_bench.simulator.machine import Held, Machine
from stridewise.runtime_bench.simulator.operands import Operand, Register
from stridewise.runtime_bench.simulator.spaces import WINDOW, WINDOWS

_SPACES = ("global", "const", "param", "local", "shared", "shared::cta")


@decoder.instruction("mov")
def _move(d: Decoder) -> Run:
    scalar = d.need("pred", *decoder.BITS, *decoder.INTEGERS, "f32", "f64")
    results, origins = (d.items(operand) for operand in d.exactly(2))
    count, bits = len(results) * len(origins), decoder.width(scalar)
    if count == 1:
        return _copy(d, scalar, results[0], origins[0])
    if scalar not in decoder.BITS or max(len(results), len(origins)) != count or bits / count % 8:
        raise Fault(f"a .{scalar} does not split into these parts")
    sources = [d.source(origin, f"b{bits // len(origins)}") for origin in origins]
    indices = [origin.index if isinstance(origin, Register) else None for origin in origins]
    targets = {
        place: d.register(result, bits // len(results)).index
        for place, result in enumerate(results)
        if result is not None
    }
    d.op.writes += targets.values()

    def regroup(machine: Machine) -> None:
        held: list[Held] = []
        values: list[Array] = []
        for source, index in zip(sources, indices):
            if index is not None and isinstance(register := machine.registers[index], Held):
                held.append(register)
                values.append(register.value)
            else:
                values.append(source(machine))
        parts = [join(values)] if len(values) > 1 else split(values[0], count)
        fenced = machine.unfenced.isdisjoint(indices)
        for place, to in targets.items():
            machine.move(to, held[0].over(parts[place]) if held else parts[place], fenced)

    return regroup


def _copy(d: Decoder, scalar: str, result: Operand, origin: Operand) -> Run:
    bits = decoder.width(scalar)
    # Legacy PTX reads special registers such as %tid as 16 bits.
    source, to = d.source(origin, scalar, wider=bits == 16), d.register(result, bits).index
    d.op.writes.append(to)
    if isinstance(origin, Register) and origin.bits == bits and not origin.negated:
        index = origin.index
        return lambda m: m.move(to, m.registers[index], index not in m.unfenced)

    def constant(machine: Machine) -> None:
        machine.write(to, source(machine).view(UNSIGNED[bits]))
        # LLVM may sink the mov of a constant below the wgmma.fence that followed it in the source.
        machine.unfenced.discard(to)

    return constant


@decoder.instruction("cvta")
def _convert_address(d: Decoder) -> Run:
    sign, space = -1 if d.flag("to") else 1, d.need(*_SPACES).partition(":")[0]
    shift = uniform(sign * WINDOWS.get(space, 0), 64)
    return d.compute(lambda address: address + shift, *[d.need("u64")] * 2)


@decoder.instruction("isspacep")
def _is_in_space(d: Decoder) -> Run:
    space = d.need("global", "local", "shared", "shared::cta").partition(":")[0]
    windows = [start // WINDOW for name, start in WINDOWS.items() if space in (name, "global")]
    return d.compute(
        lambda address: np.isin(address // WINDOW, windows, invert=space == "global"), "pred", "u64"
    )
