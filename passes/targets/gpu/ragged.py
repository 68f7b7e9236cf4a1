"""Reorders of ragged batches on a GPU."""

from collections.abc import Callable, Iterator

from stridewise.core.dtypes import BF16
from stridewise.core.targets import GpuTarget
from stridewise.errors import UnsupportedError
from stridewise.passes.ir.builder import Builder
from stridewise.passes.ir.index import Index, ceil_div
from stridewise.passes.ir.launch import Loops
from stridewise.passes.kernels.ragged.batch import Move, RaggedBatch
from stridewise.passes.kernels.ragged.checking import check_block, check_ends
from stridewise.passes.kernels.ragged.generator import RaggedGenerator
from stridewise.passes.kernels.ragged.problem import ReorderProblem, Sizes, WorkSplit
from stridewise.passes.signatures.reorder import Reordering, Shape
from stridewise.passes.targets.gpu.builder import gpu_loops

_THREADS, _BASELINE_THREADS_EACH = 128, 32
# The loads that a thread has in flight together.
_IN_FLIGHT = 4


class GpuRagged(RaggedGenerator[GpuTarget]):
    """Generates ragged reorders in which several threads share each block."""

    # Not every GPU has 64-bit integers.
    word_bytes = 4

    def work_split(self, kind: Reordering, shape: Shape) -> WorkSplit:
        blocks, name = shape.requests * shape.tables, self.target.name
        words = max(shape.values, shape.results) * max(kind.value_bytes // 4, 1)
        # The margin is for a loop's last step.
        if max(words, 2 * blocks, 2 * shape.tables * shape.ads) > 2**31 - 2**24:
            raise UnsupportedError(f"on {name} a reorder counts in 32 bits: split the batch")
        fitted = min(1 << (words // blocks // 4).bit_length(), _THREADS)
        threads_each = fitted if kind.optimized else _BASELINE_THREADS_EACH
        workgroups = min(ceil_div(blocks * threads_each, _THREADS), 64 * self.target.processors)
        return workgroups, 1, 1, 0, threads_each

    def loops(self, problem: ReorderProblem, emit: Callable[..., None]) -> Loops:
        if problem.kind.value_bytes == 2 and BF16 not in self.target.half_types:
            raise UnsupportedError(f"{self.target.name} cannot load or store 16-bit values")
        return gpu_loops(self.target, problem.sizes.workgroups, _THREADS, 0, emit)

    def check(self, batch: RaggedBatch) -> None:
        for broadcast in batch.either_way():
            for request, table, place in _blocks(batch.b, batch.sizes):
                check_block(batch, request, table, broadcast, place)
        check_ends(batch, batch.b.workgroup * _THREADS + batch.b.thread)

    def move(self, batch: RaggedBatch) -> None:
        how = _flattened if batch.kind.optimized else RaggedBatch.move_by_words
        for broadcast in batch.either_way():
            for request, table, place in _blocks(batch.b, batch.sizes):
                how(batch, batch.move(request, table, broadcast), place, batch.sizes.threads_each)
                batch.pad(request, table, place, batch.sizes.threads_each)


def _blocks(b: Builder, sizes: Sizes[Index]) -> Iterator[tuple[Index, Index, Index]]:
    """Yield each of a thread's blocks: its request, its table, and the thread's rank in it."""
    thread, threads = b.workgroup * _THREADS + b.thread, sizes.workgroups * _THREADS
    first, step = (b.quotient(n, sizes.threads_each) for n in (thread, threads))
    place = b.remainder(thread, sizes.threads_each)
    for block in b.loop(first, b.times(sizes.requests, sizes.tables), step=step):
        yield b.quotient(block, sizes.tables), b.remainder(block, sizes.tables), place


def _flattened(batch: RaggedBatch, move: Move, first: Index, step: Index) -> None:
    """Copy all the repeats of a segment in one loop, so that short ones keep every thread busy."""
    b, values, results = batch.b, batch.buffers["values"], batch.buffers["results"]
    total = b.times(move.count, move.repeats)
    for start in b.loop(first, total, step=step * _IN_FLIGHT):
        # Past the end a thread moves the last word again, which is harmless and needs no branch.
        places = [b.min(start + step * number, total - 1) for number in range(_IN_FLIGHT)]
        within = places if move.repeats == 1 else [b.remainder(at, move.count) for at in places]
        for word, at in zip([values.load(move.source + at) for at in within], places):
            results.store(word, move.target + at)
