"""Ragged reorders on the CPU. A workgroup takes tiles of blocks, and moves them by vectors."""

from collections.abc import Callable, Iterator

from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Builder
from stridewise.passes.ir.index import UNBOUNDED, Index
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels.ragged.batch import Move, RaggedBatch
from stridewise.passes.kernels.ragged.checking import check_ends, check_requests
from stridewise.passes.kernels.ragged.generator import RaggedGenerator
from stridewise.passes.kernels.ragged.problem import ReorderProblem, Sizes, WorkSplit
from stridewise.passes.signatures.reorder import Reordering, Shape
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.prefetching import LINE_BYTES

# A tile's source stays in the cache while its tables are gathered from it.
_TILE_BYTES = 2**16
# Less than this is done before a second thread has joined in.
_WORKGROUP_BYTES = 2**18
# Results beyond this would only push each other out of the caches.
_STREAMED_BYTES = 2**24
# Shorter blocks are mostly partial lines, which bypassing the cache would write many times.
_LEAST_STREAMED_LINES = 8


class CpuRagged(RaggedGenerator[CpuTarget]):
    """Generates the CPU kernels that check the offsets of a ragged batch and reorder it."""

    word_bytes = 8

    def work_split(self, kind: Reordering, shape: Shape) -> WorkSplit:
        requests, tables, ads, _, _, results = shape
        moved = results * kind.value_bytes
        if (touched := moved + tables * ads * kind.offset_bytes) < _WORKGROUP_BYTES:
            return 1, requests, tables, 0, 1
        most = min(self.target.most_workgroups, requests * tables)
        workgroups = min(touched // _WORKGROUP_BYTES + 1, most)
        tiles = max(workgroups, touched // _TILE_BYTES)
        tables_each = min(max(requests * tables // tiles, 1), tables)
        return workgroups, max(requests // tiles, 1), tables_each, moved > _STREAMED_BYTES, 1

    def loops(self, problem: ReorderProblem, emit: Callable[..., None]) -> Loops:
        return cpu_loops(self.target, problem.sizes.workgroups, emit)

    def check(self, batch: RaggedBatch) -> None:
        b = batch.b
        for broadcast in batch.either_way():
            for table, first, end in _tiles(b, batch.sizes):
                with b.when(b.less(table, 1) if not batch.kind.offset_bytes else True):
                    check_requests(batch, table, first, end, broadcast, 4 * self.target.lanes)
        check_ends(batch, b.workgroup)

    def move(self, batch: RaggedBatch) -> None:
        b, lanes = batch.b, 4 * self.target.lanes // batch.kind.value_bytes
        for broadcast in batch.either_way():
            for table, first, end in _tiles(b, batch.sizes):
                after = b.times(table, batch.row) + batch.batch_offsets.index(end)
                limit = batch.position("reordered_offsets", after)
                for request in b.loop(first, end):
                    move = batch.move(request, table, broadcast)
                    if batch.kind.optimized:
                        _by_vectors(batch, move, lanes, limit)
                    else:
                        batch.move_by_words(move)
                batch.pad(end - 1, table)


def _tiles(b: Builder, sizes: Sizes[Index]) -> Iterator[tuple[Index, Index, Index]]:
    """Yield this workgroup's share of the blocks, each as a table and a range of requests."""
    across = b.quotient(sizes.tables + sizes.tables_each - 1, sizes.tables_each)
    down = b.quotient(sizes.requests + sizes.requests_each - 1, sizes.requests_each)
    tiles = b.times(across, down)
    ends = (b.quotient(b.times(b.workgroup + end, tiles), sizes.workgroups) for end in (0, 1))
    for tile in b.loop(next(ends), next(ends)):
        request = b.times(b.quotient(tile, across), sizes.requests_each)
        start = b.times(b.remainder(tile, across), sizes.tables_each)
        for table in b.loop(start, b.min(start + sizes.tables_each, sizes.tables)):
            yield table, request, b.min(request + sizes.requests_each, sizes.requests)


def _by_vectors(batch: RaggedBatch, move: Move, lanes: int, limit: Index) -> None:
    """Copy one block with vector loads and stores.

    A store may run past the block up to `limit`, since this worker writes that memory later.
    """
    b, values, results = batch.b, batch.buffers["values"], batch.buffers["results"]
    with b.when(b.less(lanes, move.count)):
        for repeat in b.loop(move.repeats):
            _long_copy(batch, move, move.target + b.times(repeat, move.count), lanes)
    with b.when(b.within(move.count - 1, lanes)):
        end = move.target + b.times(move.repeats, move.count)
        spare = b.min(limit - end, batch.sizes.values - move.source)
        with b.when(b.less(spare, lanes)):
            _near_the_end(batch, move, lanes, limit)
        with b.when(b.less(lanes - 1, spare)):
            words = values.load(move.source, lanes)
            for at in b.loop(move.target, end, step=move.count):
                results.store(words, at)


def _near_the_end(batch: RaggedBatch, move: Move, lanes: int, limit: Index) -> None:
    """Copy a short block by whole vectors where there is room for one, and otherwise by words."""
    b, values, results = batch.b, batch.buffers["values"], batch.buffers["results"]
    roomy = b.quotient(b.max(limit - move.target - lanes, 0), move.count)
    readable = b.less(move.source + lanes, batch.sizes.values)
    whole = 0 if move.repeats == 1 else b.choose(readable, b.min(roomy, move.repeats), 0)
    for repeat in b.loop(whole):
        results.store(values.load(move.source, lanes), move.target + b.times(repeat, move.count))
    target = move.target + b.times(whole, move.count)
    batch.move_by_words(Move(move.source, target, move.count, move.repeats - whole))


def _long_copy(batch: RaggedBatch, move: Move, target: Index, lanes: int) -> None:
    """Copy a block that is longer than a vector, with non-temporal stores if the result is large.

    Stores are aligned, except the first and the last, which overlap their neighbours.
    """
    b, values, results = batch.b, batch.buffers["values"], batch.buffers["results"]
    assert isinstance(b, CpuBuilder)
    line, last = LINE_BYTES // batch.kind.value_bytes, move.count - lanes
    target = b.variable(b.value(target), 0, UNBOUNDED)

    def copy(start: Index, stop: Index) -> None:
        for at in b.loop(start, stop, step=lanes):
            results.store(values.load(move.source + at, lanes), target + at)

    results.store(values.load(move.source, lanes), target)
    aligned = lanes - target % lanes
    streamed = b.choose(b.less(0, batch.sizes.streaming), move.count, 0)
    with b.when(b.less(streamed, _LEAST_STREAMED_LINES * line)):
        copy(aligned, last)
    with b.when(b.less(_LEAST_STREAMED_LINES * line - 1, streamed)):
        first_line = line - target % line
        last_line = last - b.remainder(target + last, line)
        copy(aligned, first_line)
        for at in b.loop(first_line, last_line, step=lanes):
            b.stream(values.load(move.source + at, lanes), results.memref, target + at)
        copy(last_line, last)
    results.store(values.load(move.source + last, lanes), target + last)
