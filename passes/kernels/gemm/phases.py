"""Phases with as many taps share their code, however large the stride."""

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
        return cls(
            first=math.lookup([phase.first for phase in family], number),
            taps=family[0].taps,
            tap=math.lookup([phase.tap for phase in family], number),
            tap_step=family[0].tap_step,
            feature=math.lookup([phase.feature for phase in family], number),
            spacing=family[0].spacing,
        )


def phase_families(phases: Mapping[str, Sequence[Phase]]) -> Iterator[dict[str, list[Phase]]]:
    """Each way of taking, for every axis, the phases that have one number of taps."""
    families = []
    for of_axis in phases.values():
        by_taps = defaultdict(list)
        for phase in of_axis:
            by_taps[phase.taps].append(phase)
        families.append(by_taps.values())
    return (dict(zip(phases, family)) for family in itertools.product(*families))
