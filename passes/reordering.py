"""What the reorder's kernels and their callers agree on. Needs neither torch nor IREE.

A block is what one request holds for one table: a segment for each of its ads, or with broadcast
one segment for all of them. Blocks are contiguous before and after the move.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from stridewise.errors import UnsupportedError
from stridewise.passes.targets import CpuTarget, GpuTarget, Target

T = TypeVar("T")

GPU_THREADS = 128
_BASELINE_THREADS_EACH = 32
# A tile's source stays in the cache while its tables are gathered from it.
_TILE_BYTES = 2**16
# Less than this is done before a second thread has joined in.
_WORKGROUP_BYTES = 2**18
# Results beyond this would only push each other out of the caches.
_STREAMED_BYTES = 2**24


@dataclass(frozen=True)
class Reordering:
    """All that a binary fixes. Without `offset_bytes` each segment is one value, a length."""

    value_bytes: int
    offset_bytes: int | None
    optimized: bool = True

    @property
    def name(self) -> str:
        op = "indices" if self.offset_bytes else "lengths"
        return f"reorder_{op}_{8 * self.value_bytes}bit{'' if self.optimized else '_baseline'}"


class Shape(NamedTuple):
    requests: int
    tables: int
    # In all requests together.
    ads: int
    broadcast: bool
    values: int
    results: int


class Sizes(NamedTuple, Generic[T]):
    """The integers that follow the buffers in a call: a shape, and how its work is shared."""

    requests: T
    tables: T
    ads: T
    broadcast: T
    values: T
    results: T
    workgroups: T
    # On a CPU, the blocks in a tile, and whether stores bypass the cache.
    requests_each: T
    tables_each: T
    streaming: T
    # On a GPU, the threads that share a block.
    threads_each: T


def sizes_for(kind: Reordering, shape: Shape, target: Target) -> Sizes[int]:
    if isinstance(target, CpuTarget):
        return _cpu_sizes(kind, shape, target)
    return _gpu_sizes(kind, shape, target)


def _cpu_sizes(kind: Reordering, shape: Shape, target: CpuTarget) -> Sizes[int]:
    requests, tables, ads, _, _, results = shape
    moved = results * kind.value_bytes
    touched = moved + tables * ads * (kind.offset_bytes or 0)
    if touched < _WORKGROUP_BYTES:
        return Sizes(*shape, 1, requests, tables, 0, 1)
    workgroups = min(touched // _WORKGROUP_BYTES + 1, target.most_workgroups, requests * tables)
    tiles = max(workgroups, touched // _TILE_BYTES)
    requests_each = max(requests // tiles, 1)
    tables_each = min(max(requests * tables // tiles, 1), tables)
    return Sizes(*shape, workgroups, requests_each, tables_each, moved > _STREAMED_BYTES, 1)


def _gpu_sizes(kind: Reordering, shape: Shape, target: GpuTarget) -> Sizes[int]:
    blocks = shape.requests * shape.tables
    words = max(shape.values, shape.results) * max(kind.value_bytes // 4, 1)
    # The margin is for a loop's last step.
    if max(words, 2 * blocks, 2 * shape.tables * shape.ads) > 2**31 - 2**24:
        raise UnsupportedError(f"on {target.name} a reorder counts in 32 bits: split the batch")
    threads_each = _BASELINE_THREADS_EACH
    if kind.optimized:
        threads_each = min(1 << (words // blocks // 4).bit_length(), GPU_THREADS)
    workgroups = min(-(-blocks * threads_each // GPU_THREADS), 64 * target.processors)
    return Sizes(*shape, workgroups, 1, 1, 0, threads_each)
