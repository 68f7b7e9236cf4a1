"""The choices that turn a convolution or a matrix product into one tensor-core kernel."""

from dataclasses import dataclass
from typing import Literal

Unit = Literal["wgmma", "mma.sync"]


@dataclass(frozen=True)
class TensorCoreSchedule:
    """An implicit GEMM whose operands stream through shared memory. For f32 it means TF32."""

    unit: Unit
    # A workgroup's sums, as the instruction sees them: its M, then its N.
    block: tuple[int, ...]
    # The warps along each of those. wgmma stacks them all along M, in fours.
    warps: tuple[int, ...]
    # Steps of the reduction that shared memory holds.
    stages: int
    # Whether a step's wgmma is still running when the next step begins.
    overlap: bool = False
    # Whether M goes along the channels k, and N along the windowed operand.
    swap: bool = False
    # The innermost spatial axes along which a pixel is loaded once for all of its taps.
    halo: int = 0
    # Parts of the reduction that are computed apart and added afterwards.
    splits: int = 1

    def __str__(self) -> str:
        block, warps = ("x".join(map(str, sizes)) for sizes in (self.block, self.warps))
        words = [f"{self.unit} block({block}) warps({warps}) stages({self.stages})"]
        words += ["overlap"] * self.overlap + ["swap"] * self.swap
        words += [f"halo({self.halo})"] * bool(self.halo)
        return " ".join([*words, f"splits({self.splits})"])
