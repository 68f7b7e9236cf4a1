"""The schedule of a tensor-core kernel for a convolution or a matmul."""

from dataclasses import dataclass
from typing import Literal

Unit = Literal["wgmma", "mma.sync"]


@dataclass(frozen=True)
class TensorCoreSchedule:
    """The choices for an implicit GEMM on tensor cores. On f32 operands it computes in TF32."""

    unit: Unit
    # A workgroup's block of accumulators, as the instruction sees it: M, then N.
    block: tuple[int, ...]
    # The warps along each of those. wgmma stacks them all along M, in fours.
    warps: tuple[int, ...]
    # The K steps that shared memory holds.
    stages: int
    # Whether a step's wgmma is still running when the next step begins.
    overlap: bool = False
    # Whether M goes along the channels k, and N along the windowed operand.
    swap: bool = False
    # The innermost spatial axes along which a pixel is loaded once for all of its taps.
    halo: int = 0
    # The split-K factor: parts of K that are computed apart and added afterwards.
    splits: int = 1
    # The size of a persistent grid, whose workgroups each take one block after another, or 0.
    persistent: int = 0
    # Stream-K: how many of those share out the steps of the blocks that fill no whole wave.
    sharers: int = 0

    def __str__(self) -> str:
        block, warps = ("x".join(map(str, sizes)) for sizes in (self.block, self.warps))
        words = [f"{self.unit} block({block}) warps({warps}) stages({self.stages})"]
        words += ["overlap"] * self.overlap + ["swap"] * self.swap
        words += [f"halo({self.halo})"] * bool(self.halo)
        words += [f"persistent({self.persistent})"] * bool(self.persistent)
        words += [f"stream-k({self.sharers})"] * bool(self.sharers)
        return " ".join([*words, f"splits({self.splits})"])
