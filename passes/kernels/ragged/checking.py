"""Emits the reorder's first launch, which reads every offset and sets a flag unless all agree."""

from collections.abc import Iterator

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from stridewise.passes.ir.index import Condition, Index
from stridewise.passes.kernels.ragged.batch import AdBlock, RaggedBatch


def check_requests(
    batch: RaggedBatch, table: Index, first: Index, end: Index, broadcast: bool, vector_bytes: int
) -> None:
    """Emit one worker's check of a range of a table's blocks, a vector of ads at a time."""
    b = batch.b
    if not batch.kind.offset_bytes:
        for request in b.loop(first, end):
            _sound_request(batch, request)
        return
    offsets, lanes = batch.buffers["offsets"], vector_bytes // batch.kind.offset_bytes
    flaws: dict[int, ir.Value] = {n: b.splat(offsets.shaped(n), 0) for n in (1, lanes)}
    for request in b.loop(first, end, flaws):
        with b.when(_sound_request(batch, request), flaws):
            block = batch.block(request, table, broadcast)
            with b.when(b.less(block.ads, lanes), flaws):
                mask = b.mask(block.ads, lanes)
                found = _flaws(batch, block, 0, broadcast, lanes, mask)
                found = arith.select(mask, found, b.splat(found.type, 0))
                flaws[lanes] = arith.ori(flaws[lanes], found)
                if broadcast:
                    signs = _signs(batch, *_length(batch, "offsets", block.source))
                    flaws[1] = arith.ori(flaws[1], signs)
            with b.when(b.less(lanes - 1, block.ads), flaws):
                for ad in b.loop(0, block.ads, flaws, step=lanes):
                    found = _flaws(batch, block, b.min(ad, block.ads - lanes), broadcast, lanes)
                    flaws[lanes] = arith.ori(flaws[lanes], found)
    together = vector.reduction(offsets.type, vector.CombiningKind.OR, flaws[lanes])
    _flag_if(batch, _nonzero(batch, arith.ori(flaws[1], together)))


def check_block(
    batch: RaggedBatch, request: Index, table: Index, broadcast: bool, place: Index
) -> None:
    """Emit one thread's share of the check of a block: every few ads, from `place` on."""
    b, sound = batch.b, _sound_request(batch, request)
    if batch.kind.offset_bytes:
        with b.when(sound):
            block = batch.block(request, table, broadcast)
            if broadcast:
                signs = _signs(batch, *_length(batch, "offsets", block.source))
                _flag_if(batch, _nonzero(batch, signs))
            for ad in b.loop(place, block.ads, step=batch.sizes.threads_each):
                _flag_if(batch, _nonzero(batch, _flaws(batch, block, ad, broadcast, 1)))


def check_ends(batch: RaggedBatch, worker: Index) -> None:
    """Emit worker 0's check that each offsets tensor starts at 0 and ends at its total."""
    with batch.b.when(batch.b.less(worker, 1)):
        for offset, wanted in _ends(batch):
            _flag_if(batch, batch.b.any(batch.b.less(offset, wanted), batch.b.less(wanted, offset)))


def _ends(batch: RaggedBatch) -> Iterator[tuple[Index, Index]]:
    """Yield the first and last entry of each offsets tensor, with the value that it must have."""
    b, sizes = batch.b, batch.sizes
    lasts = {"batch_offsets": (sizes.requests, sizes.ads)}
    if batch.kind.offset_bytes:
        sources = b.choose(batch.broadcast, sizes.requests, sizes.ads)
        lasts["offsets"] = b.times(sources, sizes.tables), sizes.values
        lasts["reordered_offsets"] = b.times(sizes.ads, sizes.tables), sizes.results
    for name, (last, total) in lasts.items():
        yield batch.buffers[name].index(0), 0
        yield batch.buffers[name].index(last), total


def _sound_request(batch: RaggedBatch, request: Index) -> Condition:
    """Emit the check of a request's batch offsets, and return whether they are valid.

    Unless they are, the request's other offsets cannot even be looked up.
    """
    b = batch.b
    first, end = (batch.batch_offsets.index(request + step) for step in (0, 1))
    unsound = b.any(b.less(first, 0), b.less(end, first), b.less(batch.sizes.ads, end))
    _flag_if(batch, unsound)
    return b.negated(unsound)


def _flaws(
    batch: RaggedBatch,
    block: AdBlock,
    ad: Index,
    broadcast: bool,
    lanes: int,
    mask: ir.Value | None = None,
) -> ir.Value:
    """Emit a value that is zero where an ad's segment keeps its length and nothing is negative."""
    if broadcast:
        before = _length(batch, "offsets", block.source)
        if lanes > 1:
            kind = batch.buffers["offsets"].shaped(lanes)
            before = (vector.broadcast(kind, before[0]), vector.broadcast(kind, before[1]))
    else:
        before = _length(batch, "offsets", block.source + ad, lanes, mask)
    length, end = _length(batch, "reordered_offsets", block.target + ad, lanes, mask)
    negative = _signs(batch, arith.ori(*before), end)
    return arith.ori(arith.xori(before[0], length), negative)


def _length(
    batch: RaggedBatch, name: str, segment: Index, lanes: int = 1, mask: ir.Value | None = None
) -> tuple[ir.Value, ir.Value]:
    """Load a segment's length and its end.

    Callers check the end too: while no end is negative, no subtraction has wrapped around.
    """
    offsets = batch.buffers[name]
    start, end = (
        offsets.number(at) if lanes == 1 else offsets.load(at, lanes, mask)
        for at in (segment, segment + 1)
    )
    return arith.subi(end, start), end


def _signs(batch: RaggedBatch, first: ir.Value, second: ir.Value) -> ir.Value:
    top_bit = batch.buffers["offsets"].type.width - 1
    return arith.shrui(arith.ori(first, second), batch.b.splat(first.type, top_bit))


def _nonzero(batch: RaggedBatch, value: ir.Value) -> Condition:
    return arith.cmpi(arith.CmpIPredicate.ne, value, batch.b.splat(value.type, 0))


def _flag_if(batch: RaggedBatch, condition: Condition) -> None:
    """Emit a conditional store of the fault flag. Workers may race, but they all store 1."""
    with batch.b.when(condition):
        batch.faults.store(batch.b.splat(batch.faults.type, 1), 0)
