"""Vectorized copies between any two memory orders, and fills and tests of a strided block."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from stridewise.passes.ir.builder import Value
from stridewise.passes.ir.index import Condition, Index, bounds
from stridewise.passes.targets.cpu.builder import CpuBuilder
from stridewise.passes.targets.cpu.view import NO_EPILOGUE, Epilogue, View

_LONGEST_UNROLLED_ROW = 8


@dataclass(frozen=True)
class Run:
    """Several axes, innermost first, that are traversed as one."""

    axes: Sequence[str]
    inner_sizes: Sequence[int]
    length: Index

    @property
    def lane(self) -> str:
        """The innermost axis, which vectors run along."""
        return self.axes[0]

    def seek(self, view: View, position: Index) -> View:
        """Return `view` moved to `position` along the run, which need not be contiguous in it."""
        offset, passed = position * view.stride(self.lane), 1
        for inner, outer, size in zip(self.axes, self.axes[1:], self.inner_sizes):
            passed *= size
            if jump := view.stride(outer) - size * view.stride(inner):
                offset += position // passed * jump
        return view.shifted(offset)


def copy(
    b: CpuBuilder,
    source: View,
    target: View,
    extents: Mapping[str, Index],
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    """Copy `extents` elements through `epilogue`, transposing if the unit-stride axes differ."""
    extents = _without_units(extents)
    reads, writes = (_unit_stride_axis(view, extents) for view in (source, target))
    if reads and writes and reads != writes:
        _copy_transposing(b, source, target, extents, epilogue, reads, writes)
        return
    if not (reads or writes or epilogue.term is not None):
        for at in _other_axes(b, extents, [], source):
            value = b.load(source.buffer, source.at(at).offset)
            b.store(value, target.buffer, target.at(at).offset)
        return
    lane = writes or reads or min(extents, key=source.distance)
    run = _run(lane, extents, [source, target, *epilogue.extras])
    for at in _other_axes(b, extents, [run], target if source.padded else source):
        for start, count in _vectors(b, run.length):
            where = {**at, run.lane: start}
            value = source.at(where).load(b, run.lane, count)
            value = epilogue.at(where).apply(b, value, run.lane, count)
            target.at(where).store(b, value, run.lane, count)


def fill_zeros(b: CpuBuilder, target: View, extents: Mapping[str, Index]) -> None:
    """Store zeros to `extents` elements of `target`."""
    if any(bounds(extent)[1] <= 0 for extent in extents.values()):
        return
    extents = _without_units(extents)
    run = _run(min(extents, key=target.distance), extents, [target])
    for at in _other_axes(b, extents, [run], target):
        for start, count in _vectors(b, run.length):
            target.at({**at, run.lane: start}).store(b, b.constant(0, b.lanes), run.lane, count)


def is_finite(b: CpuBuilder, source: View, extents: Mapping[str, Index]) -> Condition:
    """Emit a test of whether all `extents` elements of `source` are finite."""
    return _always_zero(b, source, extents, lambda value: [b.sub(value, value)])[0]


def holds_only(
    b: CpuBuilder, source: View, extents: Mapping[str, Index], numbers: Sequence[float]
) -> list[Condition]:
    """Emit, for each of `numbers`, a test of whether every element equals it."""

    def misses(value: Value) -> list[Value]:
        zero, one = b.like(value, 0), b.like(value, 1)
        return [b.select(b.equal(value, b.like(value, n)), zero, one) for n in numbers]

    return _always_zero(b, source, extents, misses)


def _always_zero(
    b: CpuBuilder,
    source: View,
    extents: Mapping[str, Index],
    tests: Callable[[Value], Sequence[Value]],
) -> list[Condition]:
    """Return, for each value that `tests` gives, whether it is zero for every element.

    The values' bits are ORed together, which has a shorter latency than adding them.
    """
    extents = _without_units({axis: n for axis, n in extents.items() if source.stride(axis)})
    source = replace(source, padded=False)
    run = _run(min(extents, key=source.distance), extents, [source])
    words = ir.VectorType.get([b.lanes], ir.IntegerType.get_signless(32))
    seen = dict.fromkeys(range(len(tests(zero := b.constant(0, b.lanes)))), b.splat(words, 0))

    def take(at: Mapping[str, Index], start: Index, count: Index) -> None:
        value = source.at({**at, run.lane: start}).load(b, run.lane, count)
        for number, found in enumerate(tests(value)):
            found = b.select(count == b.lanes or b.mask(count, b.lanes), found, zero)
            seen[number] = Value(arith.ori(seen[number], arith.bitcast(words, found)))

    others = sorted((axis for axis in extents if axis not in run.axes), key=source.distance)
    with b.reduce({axis: extents[axis] for axis in reversed(others)}, seen) as at:
        whole, rest = run.length // b.lanes, run.length % b.lanes
        for piece in b.loop(0, whole, seen):
            take(at, piece * b.lanes, b.lanes)
        if bounds(rest)[1]:
            with b.when(b.less(0, rest), seen):
                take(at, whole * b.lanes, rest)
    together = (vector.reduction(words.element_type, "or", each) for each in seen.values())
    return [arith.cmpi(arith.CmpIPredicate.eq, each, b.splat(each.type, 0)) for each in together]


def _copy_transposing(
    b: CpuBuilder,
    source: View,
    target: View,
    extents: Mapping[str, Index],
    epilogue: Epilogue,
    reads: str,
    writes: str,
) -> None:
    """Copy square tiles through registers, loading along one run and storing along the other."""
    along = _run(reads, extents, [source], avoid=[writes], enough=b.lanes)
    across = _run(writes, extents, [target, *epilogue.extras], avoid=along.axes, enough=b.lanes)
    for at in _other_axes(b, extents, [along, across], target if source.padded else source):
        # The side that is not in the cache is traversed in order, for the prefetcher.
        outer, inner = (along, across) if source.padded else (across, along)
        for slow in b.pieces(outer.length, b.lanes):
            for fast in b.pieces(inner.length, b.lanes):
                (column, width), (row, height) = (slow, fast) if source.padded else (fast, slow)
                corner = source.at({**at, reads: column})
                rows = [
                    across.seek(corner, row + b.min(number, height - 1)).load(b, reads, width)
                    for number in range(b.lanes)
                ]
                where = {**at, writes: row}
                for number, value in enumerate(transpose(b, rows)[: bounds(width)[1]]):
                    with b.when(b.less(number, width)):
                        extras = [along.seek(e.at(where), column + number) for e in epilogue.extras]
                        value = Epilogue(epilogue.term, extras).apply(b, value, writes, height)
                        place = along.seek(target.at(where), column + number)
                        place.store(b, value, writes, height)


def transpose(b: CpuBuilder, rows: Sequence[Value]) -> list[Value]:
    """Transpose a square tile of vectors, using only one-instruction shuffles of x86 and NEON."""
    lanes = len(rows)

    def stage(
        values: Sequence[Value], distance: int, picks: Sequence[Sequence[int]]
    ) -> list[Value]:
        mixed = list(values)
        for low in range(lanes):
            if not low & distance:
                pair = values[low], values[low + distance]
                mixed[low], mixed[low + distance] = (b.shuffle(*pair, pick) for pick in picks)
        return mixed

    def within_quads(*pattern: int) -> list[int]:
        return [quad + i % 4 + i // 4 * lanes for quad in range(0, lanes, 4) for i in pattern]

    def alternate_quads(first: int) -> list[int]:
        return [quad + i for quad in range(first * 4, 2 * lanes, 8) for i in range(4)]

    values = stage(rows, 1, [within_quads(0, 4, 1, 5), within_quads(2, 6, 3, 7)])
    values = stage(values, 2, [within_quads(0, 1, 4, 5), within_quads(2, 3, 6, 7)])
    values = [values[quad + i] for quad in range(0, lanes, 4) for i in (0, 2, 1, 3)]
    for distance in (4, 8):
        if distance < lanes:
            values = stage(values, distance, [alternate_quads(0), alternate_quads(1)])
    return values


def _without_units(extents: Mapping[str, Index]) -> Mapping[str, Index]:
    return {axis: size for axis, size in extents.items() if size != 1} or {"": 1}


def _unit_stride_axis(view: View, extents: Mapping[str, Index]) -> str | None:
    return next((axis for axis in extents if view.stride(axis) == 1), None)


def _run(
    lane: str,
    extents: Mapping[str, Index],
    views: Sequence[View],
    avoid: Sequence[str] = (),
    enough: int | None = None,
) -> Run:
    """Return the run of `lane` and the axes that continue it in all `views`.

    It stops growing once its length is a multiple of `enough`.
    """
    axes, sizes, length = [lane], [], extents[lane]
    in_panels = any(view.panels and view.panels.axis == lane for view in views)
    while isinstance(length, int) and not in_panels and not (enough and length % enough == 0):
        following = [
            axis
            for axis in extents
            if axis not in (*axes, *avoid, *(view.panels.axis for view in views if view.panels))
            and all(view.stride(axis) == view.stride(lane) * length for view in views)
        ]
        if not following:
            break
        sizes.append(bounds(extents[axes[-1]])[1])
        axes.append(following[0])
        length = extents[following[0]] * length
    return Run(axes, sizes, length)


def _other_axes(
    b: CpuBuilder, extents: Mapping[str, Index], runs: Sequence[Run], leader: View
) -> Iterator[dict[str, Index]]:
    others = [axis for axis in extents if not any(axis in run.axes for run in runs)]
    others.sort(key=leader.distance, reverse=True)
    return b.loops({axis: extents[axis] for axis in others})


def _vectors(b: CpuBuilder, length: Index) -> Iterator[tuple[Index, Index]]:
    if isinstance(length, int) and length <= _LONGEST_UNROLLED_ROW * b.lanes:
        return ((start, min(b.lanes, length - start)) for start in range(0, length, b.lanes))
    return b.pieces(length, b.lanes)
