"""The choices that turn a convolution into one particular GPU kernel."""

from collections.abc import Mapping
from dataclasses import dataclass

from stridewise.passes.kernels.gemm.nest import listed


@dataclass(frozen=True)
class GemmSchedule:
    """An implicit GEMM through workgroup memory."""

    # The rows and columns of the result that a workgroup computes.
    block: tuple[int, ...]
    # Those that a thread computes, or with a matrix unit a subgroup.
    tile: tuple[int, ...]
    # Steps of the reduction that pass through workgroup memory together.
    depth: int
    unit: str | None = None
    # Parts of the reduction that are computed apart and added afterwards.
    splits: int = 1

    def __str__(self) -> str:
        block, tile = ("x".join(map(str, n)) for n in ((*self.block, self.depth), self.tile))
        return f"gemm {self.unit or 'fma'} block({block}) tile({tile}) splits({self.splits})"


@dataclass(frozen=True)
class DirectSchedule:
    """Threads read global memory themselves, for problems with too few channels to share."""

    threads: int
    # The part of the result that a thread holds, and reduction steps that share their loads.
    tile: Mapping[str, int]
    unroll: Mapping[str, int]
    # Threads of a workgroup that take turns through one tile's reduction.
    sharers: int = 1
    splits: int = 1

    def __str__(self) -> str:
        return (
            f"direct threads({self.threads}) tile({listed(self.tile)}) "
            f"unroll({listed(self.unroll)}) sharers({self.sharers}) splits({self.splits})"
        )


GpuSchedule = GemmSchedule | DirectSchedule
