"""The choices that turn a convolution into one particular CPU kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from stridewise.passes.kernels.gemm.nest import Nest, listed, nest_of
from stridewise.passes.kernels.gemm.problem import GemmProblem

# direct: used where it lies. staged: each block is copied to the thread's scratch, padded,
# reordered and widened to f32. packed: all blocks are staged beforehand, by a kernel of their own.
Placement = Literal["direct", "staged", "packed"]
IN_PLACE: Placement = "direct"


@dataclass(frozen=True)
class CpuSchedule:
    """The algorithm, tiling, blocking and data placement of a CPU convolution or matmul.

    Sizes are keyed by the axis names of `Nest`. Axes that are left out have size 1.
    """

    # Winograd's output tile, or 0 for the plain algorithm.
    winograd: int
    # The result axis that vectors run along.
    lane: str
    # The part of the result that is accumulated in registers.
    tile: Mapping[str, int]
    # Reduction steps that are emitted together, so that they share their loads.
    unroll: Mapping[str, int]
    # The part of the problem that is held in the L2 cache. Blocks are visited in this order.
    block: Mapping[str, int]
    # For the two operands, then the result.
    placements: tuple[Placement, ...]
    # Whether a block's lane axis is looped over outside its other axes, or inside.
    lanes_outer: bool
    # The split-K factor: parts of the reduction that are computed apart and added afterwards.
    splits: int
    workgroups: int
    # Whether the next block's operands are fetched during this one.
    prefetch: bool = False
    # A weight gradient may take its batch in equal slices, one after another, so that what it
    # packs stays in the cache. The other fields then describe one slice, which has no splits.
    slices: int = 1
    # Whether bf16 or bytes are multiplied in pairs, and whether a pair is four bytes. Sizes along
    # the pairs' axis then count pairs.
    paired: bool = False
    quads: bool = False

    def nest_for(self, problem: GemmProblem) -> Nest:
        """Return the problem's loop nest, with this schedule's Winograd tile and pairing."""
        return nest_of(problem).with_winograd(self.winograd).with_pairs(self.paired, self.quads)

    def __str__(self) -> str:
        return (
            f"{f'winograd{self.winograd}' if self.winograd else 'direct'} "
            f"lanes({self.lane}{',outer' if self.lanes_outer else ''}) tile({listed(self.tile)}) "
            f"unroll({listed(self.unroll)}) block({listed(self.block)}) "
            f"{'/'.join(self.placements)} splits({self.splits}) workgroups({self.workgroups})"
            f"{' prefetch' * self.prefetch}{f' slices({self.slices})' * (self.slices > 1)}"
            f"{' quads' if self.quads else ' paired' * self.paired}"
        )
