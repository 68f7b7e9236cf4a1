"""The special registers, such as %tid and %ctaid, which tell a thread its place in the launch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from stridewise.runtime_bench.simulator.lanes import WARP, Array, round_up


@dataclass(frozen=True)
class BlockBatch:
    """The blocks of a launch that are simulated side by side."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared_bytes: int
    numbers: Array
    """The linear index of each block in the grid."""
    first: int
    """How many blocks ran before this batch."""

    @property
    def threads(self) -> int:
        """The number of threads in a block, with the idle lanes of its last warp."""
        return round_up(prod(self.block), WARP)

    @property
    def thread(self) -> Array:
        """Each thread's linear index in its block."""
        return np.arange(self.threads)[None, :]

    @property
    def lane(self) -> Array:
        """Each thread's index in its warp."""
        return self.thread % WARP


def coordinate(number: Array, extents: tuple[int, ...], axis: int) -> Array | int:
    """Return the coordinate of a linear index along one axis, where x varies fastest."""
    return number // prod(extents[:axis]) % extents[axis] if extents[axis] > 1 else 0


_ALONG_AN_AXIS: dict[str, Callable[[int, BlockBatch], Array | int]] = {
    "tid": lambda axis, batch: coordinate(batch.thread, batch.block, axis),
    "ntid": lambda axis, batch: batch.block[axis],
    "ctaid": lambda axis, batch: coordinate(batch.numbers[:, None], batch.grid, axis),
    "nctaid": lambda axis, batch: batch.grid[axis],
    # With no clusters in the launch, each block is a cluster of its own.
    "clusterid": lambda axis, batch: coordinate(batch.numbers[:, None], batch.grid, axis),
    "nclusterid": lambda axis, batch: batch.grid[axis],
    "cluster_ctaid": lambda axis, batch: 0,
    "cluster_nctaid": lambda axis, batch: 1,
}

SPECIAL_REGISTERS: dict[str, Callable[[BlockBatch], Array | int]] = {
    "%laneid": lambda batch: batch.lane,
    "%warpid": lambda batch: batch.thread // WARP,
    "%lanemask_eq": lambda batch: 1 << batch.lane,
    "%lanemask_lt": lambda batch: (1 << batch.lane) - 1,
    "%lanemask_le": lambda batch: (2 << batch.lane) - 1,
    "%lanemask_gt": lambda batch: -(2 << batch.lane),
    "%lanemask_ge": lambda batch: -(1 << batch.lane),
    "%dynamic_smem_size": lambda batch: batch.dynamic_shared_bytes,
    "%cluster_ctarank": lambda batch: 0,
    "%cluster_nctarank": lambda batch: 1,
    **{
        f"%{name}.{letter}": partial(value, axis)
        for name, value in _ALONG_AN_AXIS.items()
        for axis, letter in enumerate("xyz")
    },
}
