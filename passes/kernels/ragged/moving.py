"""The launch that moves the blocks, once their offsets are known to be sound."""

from stridewise.passes.kernels.cpu.view import CpuBuilder
from stridewise.passes.kernels.index import UNBOUNDED, Index
from stridewise.passes.kernels.ragged.batch import Batch, Move, cpu_tiles, gpu_blocks

_LINE_BYTES = 64
# Shorter blocks are mostly partial lines, which bypassing the cache would write many times.
_LEAST_STREAMED_LINES = 8
# Loads that a GPU thread has in flight together.
_IN_FLIGHT = 4


def move_on_cpu(batch: Batch, vector_bytes: int) -> None:
    b = batch.b
    for broadcast in batch.either_way():
        for table, first, end in cpu_tiles(b, batch.sizes):
            after = b.times(table, batch.row) + batch.batch_offsets.index(end)
            limit = batch.position("reordered_offsets", after)
            for request in b.loop(first, end):
                move = batch.move(request, table, broadcast)
                if batch.kind.optimized:
                    _by_vectors(batch, move, vector_bytes // batch.kind.value_bytes, limit)
                else:
                    _by_words(batch, move)
            batch.pad(end - 1, table)


def move_on_gpu(batch: Batch, thread: Index, threads: Index) -> None:
    b, step = batch.b, batch.sizes.threads_each
    for broadcast in batch.either_way():
        for request, table, place in gpu_blocks(b, batch.sizes, thread, threads):
            move = batch.move(request, table, broadcast)
            (_flattened if batch.kind.optimized else _by_words)(batch, move, place, step)
            batch.pad(request, table, place, step)


def _by_words(batch: Batch, move: Move, first: Index = 0, step: Index = 1) -> None:
    b, values, results = batch.b, batch.buffers["values"], batch.buffers["results"]
    for repeat in b.loop(move.repeats):
        target = move.target + b.times(repeat, move.count)
        for at in b.loop(first, move.count, step=step):
            results.store(values.load(move.source + at), target + at)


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


def _by_vectors(batch: Batch, move: Move, lanes: int, limit: Index) -> None:
    """Up to `limit`, what lies past the block is this worker's to write later, so it may spill."""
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


def _near_the_end(batch: Batch, move: Move, lanes: int, limit: Index) -> None:
    """Whole vectors for the repeats that have room for one, and single words for the rest."""
    b, values, results = batch.b, batch.buffers["values"], batch.buffers["results"]
    roomy = b.quotient(b.max(limit - move.target - lanes, 0), move.count)
    readable = b.less(move.source + lanes, batch.sizes.values)
    whole = 0 if move.repeats == 1 else b.choose(readable, b.min(roomy, move.repeats), 0)
    for repeat in b.loop(whole):
        results.store(values.load(move.source, lanes), move.target + b.times(repeat, move.count))
    target = move.target + b.times(whole, move.count)
    _by_words(batch, Move(move.source, target, move.count, move.repeats - whole))


def _long_copy(batch: Batch, move: Move, target: Index, lanes: int) -> None:
    """Stores are aligned, but for the first and the last, which overlap their neighbours."""
    b, values, results = batch.b, batch.buffers["values"], batch.buffers["results"]
    assert isinstance(b, CpuBuilder)
    line, last = _LINE_BYTES // batch.kind.value_bytes, move.count - lanes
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
