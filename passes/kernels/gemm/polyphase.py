"""A strided axis as a sum of dense convolutions, each of which Winograd's algorithm can take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.passes.ir.index import ceil_div
from stridewise.passes.kernels.gemm.problem import Phase


class Polyphase(NamedTuple):
    """One of them. For each kind of tensor, its first element in a tile, and its step."""

    taps: int
    walks: Mapping[str, tuple[int, int]]

    def points(self, outputs: int) -> int:
        return outputs + self.taps - 1

    def elements(self, kind: str, outputs: int) -> range:
        first, step = self.walks[kind]
        count = {"windowed": self.points(outputs), "filter": self.taps, "plain": outputs}[kind]
        return range(first, first + count * step, step)


def polyphases_of(phases: Sequence[Phase], windowed_step: int, plain_step: int) -> list[Polyphase]:
    """None unless they are dense, and each element of a tile is in one."""
    stride, spacing = windowed_step * plain_step, phases[0].spacing
    if len(phases) != plain_step or (stride > 1 and spacing > 1):
        return []
    if any(phase.taps < windowed_step or abs(phase.tap_step) != plain_step for phase in phases):
        return []
    lowest = min(phase.feature for phase in phases)
    return [
        Polyphase(
            ceil_div(phase.taps - first, windowed_step),
            {
                "windowed": (phase.feature - lowest + first, windowed_step * spacing),
                "filter": (phase.tap + first, phase.tap_step * windowed_step),
                "plain": (phase.first, plain_step * spacing),
            },
        )
        for phase in phases
        for first in range(windowed_step)
    ]
