"""Groups the phases of a strided input gradient into families that share their code.

A family is the phases with the same number of taps. So the code stays small, however large the
stride.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stridewise.passes.ir.index import Index, IndexMath
from stridewise.passes.kernels.gemm.problem import Phase


@dataclass(frozen=True)
class PhaseAt:
    """A `Phase` that is chosen from its family at run time."""

    first: Index
    taps: int
    tap: Index
    tap_step: int
    feature: Index
    spacing: int

    @classmethod
    def of(cls, math: IndexMath, family: Sequence[Phase], number: Index) -> PhaseAt:
        """Emit the lookup of phase `number` in a family."""
        return cls(
            first=math.lookup([phase.first for phase in family], number),
            taps=family[0].taps,
            tap=math.lookup([phase.tap for phase in family], number),
            tap_step=family[0].tap_step,
            feature=math.lookup([phase.feature for phase in family], number),
            spacing=family[0].spacing,
        )


def phase_families(phases: Mapping[str, Sequence[Phase]]) -> Iterator[dict[str, list[Phase]]]:
    """Yield each way to pick, for every axis, a family of phases with equal tap counts."""
    families = []
    for of_axis in phases.values():
        by_taps = defaultdict(list)
        for phase in of_axis:
            by_taps[phase.taps].append(phase)
        families.append(by_taps.values())
    return (dict(zip(phases, family)) for family in itertools.product(*families))
