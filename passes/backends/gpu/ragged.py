"""Ragged reorders on a GPU. Several threads share each block."""

from collections.abc import Callable, Iterator

from stridewise.errors import UnsupportedError
from stridewise.passes.backends.gpu.builder import gpu_loops
from stridewise.passes.ir.builder import Builder
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ops.ragged.batch import Batch, Move
from stridewise.passes.ops.ragged.checking import check_block, check_ends
from stridewise.passes.ops.ragged.program import RaggedGenerator
from stridewise.passes.reordering import GPU_THREADS, Reordering, Sizes
from stridewise.passes.targets import GpuTarget

# Loads that a thread has in flight together.
_IN_FLIGHT = 4


class GpuRagged(RaggedGenerator[GpuTarget]):
    # Not every GPU has 64 bits.
    word_bytes = 4

    def loops(self, kind: Reordering, emit: Callable[..., None]) -> Loops:
        if kind.value_bytes == 2 and "bfloat16" not in self.target.half_types:
            raise UnsupportedError(f"{self.target.name} cannot load or store 16-bit values")
        return gpu_loops(self.target, None, GPU_THREADS, 0, emit)

    def check(self, batch: Batch) -> None:
        for broadcast in batch.either_way():
            for request, table, place in _blocks(batch.b, batch.sizes):
                check_block(batch, request, table, broadcast, place)
        check_ends(batch, batch.b.workgroup * GPU_THREADS + batch.b.thread)

    def move(self, batch: Batch) -> None:
        how = _flattened if batch.kind.optimized else Batch.move_by_words
        for broadcast in batch.either_way():
            for request, table, place in _blocks(batch.b, batch.sizes):
                how(batch, batch.move(request, table, broadcast), place, batch.sizes.threads_each)
                batch.pad(request, table, place, batch.sizes.threads_each)


def _blocks(b: Builder, sizes: Sizes[Index]) -> Iterator[tuple[Index, Index, Index]]:
    """A thread's share: a request, a table, and its place among the threads of that block."""
    thread, threads = b.workgroup * GPU_THREADS + b.thread, sizes.workgroups * GPU_THREADS
    first, step = (b.quotient(n, sizes.threads_each) for n in (thread, threads))
    place = b.remainder(thread, sizes.threads_each)
    for block in b.loop(first, b.times(sizes.requests, sizes.tables), step=step):
        yield b.quotient(block, sizes.tables), b.remainder(block, sizes.tables), place


def _flattened(batch: Batch, move: Move, first: Index, step: Index) -> None:
    """Threads share all the repeats together, so that short segments keep them all busy."""
    b, values, results = batch.b, batch.buffers["values"], batch.buffers["results"]
    total = b.times(move.count, move.repeats)
    for start in b.loop(first, total, step=step * _IN_FLIGHT):
        # Past the end a thread moves the last word again, which is harmless and needs no branch.
        places = [b.min(start + step * number, total - 1) for number in range(_IN_FLIGHT)]
        within = places if move.repeats == 1 else [b.remainder(at, move.count) for at in places]
        for word, at in zip([values.load(move.source + at) for at in within], places):
            results.store(word, move.target + at)
