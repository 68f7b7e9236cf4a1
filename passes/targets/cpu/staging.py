"""Stages blocks: moves one block of a tensor between its own memory and a thread's scratch.

Padding, the change of layout, widening to f32 and Winograd's transforms all happen on the way.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from stridewise.core.dtypes import F32
from stridewise.core.sizes import at_most, is_static
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import Index, bounds
from stridewise.passes.kernels.gemm.addressing import Position
from stridewise.passes.kernels.gemm.nest import Tensor
from stridewise.passes.targets.cpu.builder import CpuBuilder, IntegerScratch
from stridewise.passes.targets.cpu.copying import copy, fill_zeros
from stridewise.passes.targets.cpu.magnitudes import magnitudes_beside, measure
from stridewise.passes.targets.cpu.pairs import Pairs
from stridewise.passes.targets.cpu.plan import Layout, Plan
from stridewise.passes.targets.cpu.view import Edge, Epilogue, View
from stridewise.passes.targets.cpu.winograd import tile_extents, transform

# Spare floats after our own buffers, for vectors that are read past the end of the last row.
SLACK = 64


@dataclass(frozen=True)
class Block:
    """One block of the loop nest: its index, its first position and its extent on each axis."""

    numbers: Mapping[str, Index]
    origin: Mapping[str, Index]
    extents: Mapping[str, Index]

    @classmethod
    def at(
        cls, b: CpuBuilder, plan: Plan, numbers: Mapping[str, Index], of: Tensor | None = None
    ) -> "Block":
        """Return the block with the indices `numbers`, on the axes of `of` alone if it is given."""
        whole = {axis: n for axis, n in plan.nest.extents.items() if not of or axis in of.axes}
        steps = {axis: _step(b, plan, axis) for axis in whole}
        origin = {axis: b.times(numbers.get(axis, 0), steps[axis]) for axis in whole}
        extents = {axis: b.min(steps[axis], whole[axis] - origin[axis]) for axis in whole}
        return cls(numbers, origin, extents)

    def corner(self, tensor: Tensor) -> dict[str, Index]:
        """Return the first element of `tensor` that the block touches, which may be padding."""
        return {axis: self.origin[axis] * a.step + a.low for axis, a in tensor.axes.items()}


def _step(b: CpuBuilder, plan: Plan, axis: str) -> Index:
    step = plan.steps.get(axis, plan.size(axis))
    return step if is_static(step) else b.variable(b.value(step), 1, plan.size(axis))


class Stager:
    """The owner of a thread's scratch, which copies blocks into and out of it."""

    def __init__(self, b: CpuBuilder, plan: Plan, resident: list[Tensor], moved: list[Tensor]):
        """Allocate scratch. `resident` tensors get a place in it, and `moved` ones pass through."""
        self._b, self._plan = b, plan
        self._starts, end = {}, 0
        for tensor in resident:
            self._starts[tensor], end = end, end + plan.room_for(tensor)
        # Blocks on their way to or from Winograd's form take turns in one area.
        self._transit = end
        if plan.nest.winograd:
            end += max((plan.staged_layout(tensor).elements for tensor in moved), default=0)
        self._scratch = b.scratch(end + SLACK) if end else None

    def place_of(self, tensor: Tensor) -> View:
        """Return the view of a resident tensor's block in scratch."""
        return self._view(tensor, self._starts[tensor], self._plan.layout(tensor))

    def _in_transit(self, tensor: Tensor) -> View:
        return self._view(tensor, self._transit, self._plan.staged_layout(tensor))

    def _view(self, tensor: Tensor, start: int, layout: Layout) -> View:
        assert self._scratch
        if tensor is self._plan.nest.result and not self._plan.nest.dtype.is_float:
            return layout.view(IntegerScratch(self._scratch.memref, F32), start)
        return layout.view(self._scratch, start)

    def read(self, tensor: Tensor, source: Buffer, block: Block, target: View) -> None:
        """Copy a block of `tensor` to `target`, zero-padded, and transformed under Winograd."""
        b, plan = self._b, self._plan
        staged = self._in_transit(tensor) if plan.nest.winograd else target
        wanted = self._spans(tensor, block)
        corner = block.corner(tensor)
        inside: dict[str, Index] = {}
        for axis in plan.staged_layout(tensor).sizes:
            first = b.clamp(_first_held(tensor, axis) - corner[axis], 0, wanted[axis])
            beyond = self._inside_end(tensor, axis, corner[axis], first, wanted[axis])
            for start, stop in (0, first), (beyond, wanted[axis]):
                fill_zeros(b, staged.at(inside | {axis: start}), wanted | {axis: stop - start})
            inside[axis], wanted[axis] = first, b.max(beyond - first, 0)
        for view, at, extents in self._stretches(tensor, source, block, inside, wanted):
            if all(bounds(span)[1] > 0 for span in extents.values()):
                copy(b, view.at(at), staged.at(at), extents)
        if plan.nest.winograd:
            transform(b, plan, tensor, staged, target, block.extents)
        if plan.keeps_magnitudes(tensor):
            spans = self._spans(tensor, block)
            measure(b, plan, tensor, staged, spans, magnitudes_beside(plan, tensor, target))

    def _stretches(
        self, tensor: Tensor, source: Buffer, block: Block, start: Position, extents: Position
    ) -> Iterator[tuple[View, Position, Position]]:
        """Yield the view, start and extents of each part of a block that one copy can read.

        Where pairs reach past the tensor's edges, those that lack an element are read apart.
        """
        b, view, pairing = self._b, in_place(tensor, source, block), tensor.pairing
        if not (pairing and pairing.seconds):
            yield view, start, extents
            return
        axis, (first, beyond) = pairing.axis, pairing.seconds
        cuts = first, 0, beyond, tensor.axes[axis].size
        low, high = start[axis], start[axis] + extents[axis]
        ends = [b.clamp(cut - block.corner(tensor)[axis], low, high) for cut in cuts]
        whole = [n * pairing.apart for n in range(pairing.members)]
        for n, halves in enumerate([(None, pairing.apart), whole, whole[: pairing.last]]):
            if cuts[n] < cuts[n + 1]:
                count = b.clamp(ends[n + 1] - ends[n], 0, cuts[n + 1] - cuts[n])
                part = replace(view, buffer=Pairs.of(source, pairing.members, halves))
                with b.when(b.less(0, count)):
                    count = 1 if bounds(count)[1] == 1 else count
                    yield part, {**start, axis: ends[n]}, {**extents, axis: count}

    def write(
        self,
        tensor: Tensor,
        target: View,
        block: Block,
        epilogue: Epilogue,
        mend: Callable[[View, Mapping[str, Index]], None],
    ) -> None:
        """Copy a result block from scratch to `target` through `epilogue`.

        Under Winograd, `mend` gets the inverse transform's output and extents before the epilogue.
        """
        b, plan = self._b, self._plan
        staged = self.place_of(tensor)
        if plan.nest.winograd:
            transformed, staged = staged, self._in_transit(tensor)
            transform(b, plan, tensor, staged, transformed, block.extents, inverse=True)
        corner = block.corner(tensor)
        extents = {
            axis: self._inside_end(tensor, axis, corner[axis], 0, span)
            for axis, span in self._spans(tensor, block).items()
        }
        if plan.nest.rounds_tiles:
            mend(staged, extents)
        copy(b, staged, target, extents, epilogue)

    def _spans(self, tensor: Tensor, block: Block) -> dict[str, Index]:
        positions = dict(block.extents)
        if self._plan.nest.winograd:
            positions |= tile_extents(self._plan, block.extents)
        return {a: (positions[a] - 1) * at.step + at.span(1) for a, at in tensor.axes.items()}

    def _inside_end(
        self, tensor: Tensor, axis: str, corner: Index, first: Index, span: Index
    ) -> Index:
        access, plan = tensor.axes[axis], self._plan
        positions = plan.nest.extents[axis]
        if plan.nest.winograd and axis in plan.tile_counts and axis not in plan.steps:
            positions = plan.counts[axis] * plan.size(axis)
        if at_most(access.low + access.span(positions), access.size):
            return span
        return self._b.clamp(access.size - corner, first, span)


def _first_held(tensor: Tensor, axis: str) -> int:
    pairing = tensor.pairing
    return pairing.seconds[0] if pairing and pairing.seconds and pairing.axis == axis else 0


def in_place(tensor: Tensor, buffer: Buffer, block: Block) -> View:
    """Return a view of the block in the tensor's own memory."""
    if pairing := tensor.pairing:
        halves = [] if pairing.is_word else [n * pairing.apart for n in range(pairing.members)]
        buffer = Pairs.of(buffer, pairing.members, halves)
    return View(buffer, 0, tensor.strides).at(block.corner(tensor))


def in_place_with_edges(plan: Plan, tensor: Tensor, buffer: Buffer, block: Block) -> View:
    """Return a view of the block in the tensor's own memory, with edges where padding begins."""
    corner = block.corner(tensor)
    edges = [Edge(corner[a], {a: 1}, tensor.axes[a].size) for a in plan.overhanging(tensor)]
    return replace(in_place(tensor, buffer, block), edges=edges)
