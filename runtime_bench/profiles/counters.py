"""What the simulator counted in one launch, and what that says about the kernel."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from stridewise.runtime_bench.profiles.units import counted

_SECTOR_BYTES = 32
_NOTABLE_SHARING, _WASTEFUL = 1.1, 0.9
_NOISE = re.compile(r"\s*(\.loc\b|\.file\b|// (begin|end) inline asm|\$L__tmp|$)")


@dataclass(frozen=True)
class Counters:
    """The simulator's counts of instructions and memory accesses in one launch.

    As in Nsight Compute, a sector is 32 bytes of global memory, and a wavefront is one pass through
    the banks of shared memory.
    """

    instructions: int = 0
    matrix_instructions: int = 0
    # What the threads asked of global memory, and the sectors that it took to serve them.
    global_bytes: int = 0
    global_sectors: int = 0
    shared_wavefronts: int = 0
    # The wavefronts beyond the fewest possible.
    bank_conflicts: int = 0

    @classmethod
    def of(cls, simulated: object) -> Self:
        """Copy the simulator's own counters, so that reading a profile needs no simulator."""
        return cls(*(int(getattr(simulated, field.name)) for field in fields(cls)))

    @property
    def sector_use(self) -> float | None:
        """The bytes requested from global memory, over the bytes in the sectors touched.

        It is above 1 where the threads of a warp ask for the same bytes.
        """
        touched = _SECTOR_BYTES * self.global_sectors
        return self.global_bytes / touched if touched > 0 else None

    @property
    def conflict_ways(self) -> float | None:
        """The wavefronts of an average access to shared memory, over the fewest possible."""
        fewest = self.shared_wavefronts - self.bank_conflicts
        return self.shared_wavefronts / fewest if fewest > 0 else None

    @property
    def on_sectors(self) -> str | None:
        """A phrase that describes coalescing, or None if global memory was not accessed."""
        if (use := self.sector_use) is None:
            return None
        if use >= _NOTABLE_SHARING:
            return f"uses each sector {_brief(use)} times over"
        return f"uses {min(use, 1):.0%} of each sector"

    @property
    def on_banks(self) -> str | None:
        """A phrase that describes bank conflicts, or None if shared memory was not accessed."""
        if (ways := self.conflict_ways) is None:
            return None
        if not self.bank_conflicts:
            return "no bank conflicts"
        return "few bank conflicts" if _brief(ways) == "1" else f"{_brief(ways)}-way bank conflicts"

    @property
    def on_instructions(self) -> str:
        """A phrase that gives the number of instructions, and how many were MMAs."""
        matrix = f"{self.matrix_instructions:,}" if self.matrix_instructions else "none"
        return f"{counted(self.instructions, 'instruction')}, {matrix} on the matrix units"

    def __str__(self) -> str:
        return "; ".join(filter(None, (self.on_sectors, self.on_banks, self.on_instructions)))


def with_counters(ptx: str, by_line: Mapping[int, object]) -> str:
    """Return PTX with a comment on each line that ran. `!!` marks wasted sectors and conflicts."""
    lines = dict(enumerate(ptx.expandtabs(4).splitlines(), 1))
    for number, simulated in by_line.items():
        each = Counters.of(simulated)
        is_wasteful = (each.sector_use or 1) < _WASTEFUL or each.bank_conflicts
        notes = filter(None, (f"{each.instructions:,}x", each.on_sectors, each.on_banks))
        lines[number] = f"{lines[number]:<56} // {'!! ' * bool(is_wasteful)}{', '.join(notes)}"
    return "\n".join(text for text in lines.values() if not _NOISE.match(text))


def _brief(ratio: float) -> str:
    return f"{round(ratio, 1):g}"
