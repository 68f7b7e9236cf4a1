"""The schedules of the portable GPU kernels for convolutions and matmuls."""

from collections.abc import Mapping
from dataclasses import dataclass

from stridewise.passes.kernels.gemm.nest import listed


@dataclass(frozen=True)
class GemmSchedule:
    """The schedule of an implicit GEMM whose operands pass through shared memory."""

    # The rows and columns of the result that a workgroup computes.
    block: tuple[int, ...]
    # The rows and columns that a thread computes, or with MMAs a subgroup.
    tile: tuple[int, ...]
    # The block's size along K.
    depth: int
    # The name of the MMA instruction, or None for FMAs.
    unit: str | None = None
    # The split-K factor: parts of K that are computed apart and added afterwards.
    splits: int = 1

    def __str__(self) -> str:
        block, tile = ("x".join(map(str, n)) for n in ((*self.block, self.depth), self.tile))
        return f"gemm {self.unit or 'fma'} block({block}) tile({tile}) splits({self.splits})"


@dataclass(frozen=True)
class DirectSchedule:
    """The schedule of an unstaged kernel, whose threads read global memory themselves.

    It is for problems with too few channels for threads to share their loads.
    """

    threads: int
    # The part of the result that a thread holds, and reduction steps that share their loads.
    tile: Mapping[str, int]
    unroll: Mapping[str, int]
    # The threads of a workgroup that take turns through one tile's reduction.
    sharers: int = 1
    splits: int = 1

    def __str__(self) -> str:
        return (
            f"direct threads({self.threads}) tile({listed(self.tile)}) "
            f"unroll({listed(self.unroll)}) sharers({self.sharers}) splits({self.splits})"
        )


GpuSchedule = GemmSchedule | DirectSchedule
