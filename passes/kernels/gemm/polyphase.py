"""Polyphase decomposition, which lets Winograd's algorithm take a strided axis.

A convolution with stride s is the sum of s dense ones, its polyphase components. Component r
convolves inputs r, r + s, ... with taps r, r + s, ..., and has a Winograd transform of its own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.passes.ir.index import ceil_div
from stridewise.passes.kernels.gemm.problem import Phase


class Polyphase(NamedTuple):
    """One polyphase component of a strided axis: a dense convolution with `taps` taps."""

    taps: int
    # For each kind of tensor, the component's first element in a tile, and its step.
    slices: Mapping[str, tuple[int, int]]

    def points(self, outputs: int) -> int:
        """Return the size of the Winograd transform F(outputs, taps)."""
        return outputs + self.taps - 1

    def elements(self, kind: str, outputs: int) -> range:
        """Return the positions that this component takes in a tile of one kind of tensor."""
        first, step = self.slices[kind]
        count = {"windowed": self.points(outputs), "filter": self.taps, "plain": outputs}[kind]
        return range(first, first + count * step, step)


def polyphases_of(phases: Sequence[Phase], windowed_step: int, plain_step: int) -> list[Polyphase]:
    """Return the polyphase components of an axis.

    The list is empty unless they are dense, and each element of a tile is in one of them.
    """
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
