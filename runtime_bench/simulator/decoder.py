"""Decodes PTX instructions into closures that run on a `Machine`.

Each `*_ops` module registers a builder for its opcodes with `@instruction`. A builder runs once for
each instruction: it checks the modifiers and operands through a `Decoder`, and returns the action.
A `Source` is a closure that reads an operand, and a `Sink` one that writes a result.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from stridewise.runtime_bench.simulator.lanes import UNSIGNED, Array, Fault, uniform
from stridewise.runtime_bench.simulator.linker import Instruction
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.operands import (
    AddressOperand,
    Literal,
    NameOperand,
    Operand,
    Register,
    VectorOperand,
)
from stridewise.runtime_bench.simulator.syntax import Statement

Run: TypeAlias = Callable[[Machine], None]
Source: TypeAlias = Callable[[Machine], Array]
Sink: TypeAlias = Callable[[Machine, Array], None]

BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
WORDS = ("u32", "s32", "u64", "s64")
HALF_TYPES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = ("f32", "f64", *HALF_TYPES)

DTYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(bool),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    **{f"{kind}{bits}": UNSIGNED[bits] for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    # numpy does not compute in these types, so they are held as raw bits.
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), UNSIGNED[16]),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "u16x2", "s16x2"), UNSIGNED[32]),
    "f32x2": UNSIGNED[64],
}


def width(scalar: str) -> int:
    """Return the number of bits in a PTX type."""
    return 1 if scalar == "pred" else 8 * DTYPES[scalar].itemsize


@dataclass(frozen=True)
class Jump:
    """A branch to an instruction's position. With `index`, each thread picks one of `targets`."""

    targets: tuple[int, ...]
    index: Source | None = None


@dataclass(frozen=True)
class Exit:
    """The action that ends the threads that run it."""


@dataclass(frozen=True)
class Barrier:
    """An arrival at a named barrier. With no `count`, it expects every thread of the block."""

    number: Source
    count: Source | None
    waits: bool


Action: TypeAlias = Run | Jump | Exit | Barrier


@dataclass(slots=True)
class Decoded:
    """A decoded instruction: its action, its guard predicate, and what it reads and writes."""

    statement: Statement
    action: Action = field(default_factory=Exit)
    guard: Source | None = None
    waits_for: Callable[[Machine], Array] | None = None
    """Returns the active threads that must wait for others to reach this instruction."""
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    last_reads: tuple[int, ...] = ()
    """The registers that nothing reads after this instruction."""
    parameter: int | None = None
    """The address of the kernel parameter that the instruction loads."""
    loads: bool = False
    stores: tuple[AddressOperand, int] | None = None
    """The address and the size in bytes, if the instruction may store to global memory."""


Builder: TypeAlias = Callable[["Decoder"], Action]
_Builder = TypeVar("_Builder", bound=Builder)
_BUILDERS: dict[str, list[tuple[Sequence[str], Builder]]] = {}


def instruction(*names: str, having: Sequence[str] = ()) -> Callable[[_Builder], _Builder]:
    """Return a decorator that registers a builder for these opcodes.

    With `having`, the builder takes only the forms with one of those modifiers, and is tried first.
    """

    def register(builder: _Builder) -> _Builder:
        for name in names:
            _BUILDERS.setdefault(name, []).append((having, builder))
            _BUILDERS[name].sort(key=lambda entry: not entry[0])
        return builder

    return register


def decode(source: Instruction, target: str) -> Decoded:
    """Decode an instruction for a target, or raise a `SimulationError` that names its line."""
    decoder = Decoder(source, target)
    try:
        if source.guard:
            decoder.op.guard = decoder.source(source.guard, "pred")
        for having, builder in _BUILDERS.get(decoder.name, ()):
            if not having or any(modifier in having for modifier in decoder.modifiers):
                decoder.op.action = builder(decoder)
                break
        else:
            raise Fault(f"unknown instruction {source.opcode}")
        if decoder.modifiers:
            raise Fault(f"unknown modifier .{decoder.modifiers[0]} in {source.opcode}")
    except Fault as fault:
        raise source.statement.error(str(fault)) from None
    return decoder.op


class Decoder:
    """The modifiers and operands of one instruction, as its builder consumes them.

    A builder takes each modifier that it understands. One that is left over is an error.
    """

    def __init__(self, source: Instruction, target: str) -> None:
        self.opcode, self.operands, self.target = source.opcode, source.operands, target
        self.name, *self.modifiers = source.opcode.split(".")
        self.op = Decoded(source.statement)

    def take(self, *choices: str) -> str | None:
        """Consume and return the first modifier that is among `choices`, or return None."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def flag(self, name: str) -> bool:
        """Consume an optional modifier, and return whether it was present."""
        return self.take(name) is not None

    def need(self, *choices: str) -> str:
        """Consume and return the first modifier that is among `choices`, or raise a `Fault`."""
        found = self.take(*choices)
        if found is None:
            listed = ", ".join(f".{choice}" for choice in choices)
            raise Fault(f"unknown instruction {self.opcode}: expected one of {listed}")
        return found

    def shape(self) -> tuple[int, ...]:
        """Consume a shape modifier such as .m16n8k16, and return its numbers."""
        found = next((m for m in self.modifiers if re.fullmatch(r"m\d+n\d+(k\d+)?", m)), None)
        if found is None:
            raise Fault(f"unknown instruction {self.opcode}: it has no shape")
        self.modifiers.remove(found)
        return tuple(map(int, re.findall(r"\d+", found)))

    def since(self, architecture: int) -> None:
        """Raise a `Fault` if the target is older than `sm_<architecture>`."""
        if int(self.target[3:].rstrip("af")) < architecture:
            raise Fault(f"{self.opcode} needs sm_{architecture}, but the .target is {self.target}")

    def exactly(self, count: int) -> tuple[Operand, ...]:
        """Return the operands, after checking that there are `count` of them."""
        if len(self.operands) != count:
            raise Fault(f"{self.opcode} takes {count} operands, not {len(self.operands)}")
        return self.operands

    def items(self, operand: Operand, count: int | None = None) -> tuple[Operand, ...]:
        """Return the elements of a vector operand, or a scalar operand alone, checking `count`."""
        items = operand.items if isinstance(operand, VectorOperand) else (operand,)
        if count is not None and len(items) != count:
            raise Fault(f"expected {count} registers in an operand, not {len(items)}")
        return items

    def constant(self, operand: Operand) -> int:
        """Return the value of an operand that must be an integer literal."""
        if not (isinstance(operand, Literal) and isinstance(operand.value, int)):
            raise Fault("expected an integer constant as an operand")
        return operand.value

    def register(self, operand: Operand, bits: int, wider: bool = False) -> Register:
        """Return an operand that must be a register of `bits` bits, or more with `wider`."""
        if isinstance(operand, VectorOperand) and len(operand.items) == 1:
            operand = operand.items[0]
        if not isinstance(operand, Register):
            raise Fault("expected a register as an operand")
        if operand.bits < bits or (operand.bits > bits and not wider):
            raise Fault(f"a register of {operand.bits} bits stands where {bits} are needed")
        return operand

    def source(self, operand: Operand, scalar: str, wider: bool = False) -> Source:
        """Return a closure that reads an operand as the PTX type `scalar`.

        With `wider`, a register may be wider than the type, as ld, st and cvt allow.
        """
        dtype, bits = DTYPES[scalar], width(scalar)
        if isinstance(operand, Literal | NameOperand):
            number = operand.address if isinstance(operand, NameOperand) else operand.bits(scalar)
            value = uniform(number, bits).view(dtype)
            return lambda machine: value
        register = self.register(operand, bits, wider)
        index, stored = register.index, UNSIGNED[register.bits]
        self.op.reads.append(index)
        if register.negated:
            return lambda machine: ~machine.registers[index].view(dtype)
        if register.bits > bits:
            cut = UNSIGNED[bits]
            return lambda machine: machine.registers[index].view(stored).astype(cut).view(dtype)
        return lambda machine: machine.registers[index].view(dtype)

    def sink(self, operand: Operand, scalar: str, wider: bool = False) -> Sink:
        """Return a closure that writes a result of the PTX type `scalar` to an operand.

        With `wider`, a wider register gets the result sign-extended or zero-extended.
        """
        if operand is None:
            return lambda machine, value: None
        bits = width(scalar)
        register = self.register(operand, bits, wider)
        index, stored = register.index, UNSIGNED[register.bits]
        self.op.writes.append(index)
        if register.bits > bits:
            own = DTYPES[scalar] if scalar[0] == "s" else UNSIGNED[bits]
            return lambda machine, value: machine.write(index, value.view(own).astype(stored))
        return lambda machine, value: machine.write(index, value.view(stored))

    def address(self, operand: Operand, shift: int = 0) -> Source:
        """Return a closure that computes an address operand plus `shift`, as int64."""
        if not isinstance(operand, AddressOperand):
            raise Fault("expected an address in brackets as an operand")
        base, offset = operand.base, operand.offset + shift
        if not isinstance(base, Register):
            constant = uniform(offset + (base.address if base else 0), 64).view(np.int64)
            return lambda machine: constant
        if base.bits == 64:
            wide = self.source(base, "s64")
            return (lambda machine: wide(machine) + offset) if offset else wide
        narrow, step = self.source(base, "u32"), uniform(offset, 32)
        return lambda machine: (narrow(machine) + step).astype(np.int64)

    def compute(self, function: Callable[..., Array], result: str, *scalars: str) -> Run:
        """Build an elementwise instruction from `function` and its result and source types."""
        first, *others = self.exactly(1 + len(scalars))
        sources = [self.source(operand, scalar) for operand, scalar in zip(others, scalars)]
        sink = self.sink(first, result)
        if len(sources) == 2:
            left, right = sources
            return lambda machine: sink(machine, function(left(machine), right(machine)))
        return lambda machine: sink(machine, function(*[source(machine) for source in sources]))

    def gather(self, group_size: int) -> None:
        """Make threads wait at this instruction for the live rest of their warp or warpgroup."""

        def waits_for(machine: Machine) -> Array:
            here = machine.active
            return here & machine.in_partial_groups(here | ~machine.live, group_size)

        self.op.waits_for = waits_for

    def sync_aligned(self, group_size: int) -> None:
        """Require the .sync.aligned modifiers, and make a warp or warpgroup converge here."""
        self.need("sync")
        self.need("aligned")
        self.gather(group_size)
