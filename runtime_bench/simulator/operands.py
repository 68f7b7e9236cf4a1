"""The operands of an instruction, once their names are resolved."""

import re
import struct
from dataclasses import dataclass, field
from typing import TypeAlias

from stridewise.runtime_bench.simulator.lanes import Fault


@dataclass(frozen=True)
class Register:
    """A register, by its index in the machine. A predicate written as `!p` is `negated`."""

    index: int
    bits: int
    negated: bool = False


@dataclass(frozen=True)
class Literal:
    """An immediate integer or float."""

    value: int | float
    pattern: tuple[int, int] | None = None
    """The width and the bits of a float that was written in hexadecimal."""

    def bits(self, scalar: str) -> int:
        """Return the bit pattern that this literal has as an operand of the PTX type `scalar`."""
        width = 1 if scalar == "pred" else int(re.findall(r"\d+", scalar)[0])
        if self.pattern and self.pattern[0] == width:
            return self.pattern[1]
        if scalar == "pred":
            return int(self.value != 0)
        if scalar in ("f32", "f64") or (isinstance(self.value, float) and scalar in ("b32", "b64")):
            return int.from_bytes(struct.pack("<f" if width == 32 else "<d", self.value), "little")
        if isinstance(self.value, float):
            raise Fault(f"{self.value} is no .{scalar}")
        return self.value


@dataclass(frozen=True)
class NameOperand:
    """A variable's name as an operand, resolved to its address in its own state space."""

    space: str
    address: int


@dataclass(frozen=True)
class AddressOperand:
    """An address in brackets, `[base + offset]`. With no base, the offset is absolute."""

    base: Register | NameOperand | None
    offset: int


@dataclass(eq=False)
class Label:
    """A branch target, resolved to an instruction's position."""

    position: int = -1
    table: list["Label"] = field(default_factory=list)
    """The labels that a .branchtargets lists."""


@dataclass(frozen=True)
class VectorOperand:
    """A vector in braces, or two results joined by `|`."""

    items: tuple["Operand", ...]


Operand: TypeAlias = (
    Register | Literal | NameOperand | AddressOperand | Label | VectorOperand | None
)
"""Any operand. None stands for PTX's sink symbol, `_`."""


def literal(text: str) -> Literal:
    """Parse a PTX integer or float literal."""
    try:
        if text[:2] in ("0f", "0F", "0d", "0D"):
            raw = bytes.fromhex(text[2:])
            (value,) = struct.unpack(">f" if text[1] in "fF" else ">d", raw)
            return Literal(value, (8 * len(raw), int(text[2:], 16)))
        digits = text.removesuffix("U")
        if re.fullmatch(r"-?0\d+", digits):
            return Literal(int(digits, 8))
        if re.fullmatch(r"[-+]?(0[xX][\da-fA-F]+|0[bB][01]+|\d+)", digits):
            return Literal(int(digits, 0))
        return Literal(float(text))
    except (ValueError, struct.error):
        raise Fault(f"cannot read the number {text}") from None


CARRY = Register(0, 1)
"""The carry flag, which add.cc and similar set. It is the first register of every kernel."""
