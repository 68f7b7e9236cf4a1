"""Where a thread is in the launch, as its special registers tell it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from stridewise.runtime_bench.simulator.lanes import WARP, Array


@dataclass(frozen=True)
class BlockBatch:
    """The blocks that run side by side."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared_bytes: int
    numbers: Array
    """Their linear numbers in the grid."""
    first: int
    """How many blocks ran before them."""

    @property
    def threads(self) -> int:
        """In a block, with the idle lanes of its last warp."""
        return -(-prod(self.block) // WARP) * WARP

    @property
    def thread(self) -> Array:
        return np.arange(self.threads)[None, :]

    @property
    def lane(self) -> Array:
        return self.thread % WARP


def coordinate(number: Array, extents: tuple[int, ...], axis: int) -> Array | int:
    return number // prod(extents[:axis]) % extents[axis] if extents[axis] > 1 else 0


_ALONG_AN_AXIS: dict[str, Callable[[int, BlockBatch], Array | int]] = {
    "tid": lambda axis, batch: coordinate(batch.thread, batch.block, axis),
    "ntid": lambda axis, batch: batch.block[axis],
    "ctaid": lambda axis, batch: coordinate(batch.numbers[:, None], batch.grid, axis),
    "nctaid": lambda axis, batch: batch.grid[axis],
    # With no clusters in the launch, each block is one.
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
