"""Rewrite adaptive pooling, and what `normalize-pools` left, as gathers and reductions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import guards_to_fit
from stridewise.core.dtypes import DType
from stridewise.core.sizes import smallest
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.modules import add_guards
from stridewise.passes.ir.terms import Term, index_type, maximum, minimum, position, where
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.reduction.op import Reducing, wide
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give, stem

rules = Rules()


class NormalizeWindows(Rewriting):
    """Pools one axis at a time, so that a large window costs its side and not its area."""

    rules = rules


@dataclass(frozen=True)
class _Windows:
    """The pooling windows along one axis. Without a `stride` they are adaptive."""

    axis: int
    size: int
    outputs: int
    taps: int
    stride: int = 0
    pad: int = 0
    dilation: int = 1

    @property
    def integer(self) -> DType:
        return index_type(self.reach)

    @property
    def reach(self) -> int:
        """A bound on the numbers from which a window's place is computed."""
        return (self.size + self.taps + 1) * (self.stride or self.outputs + 1)

    def start(self, output: Term) -> Term:
        return output * self.stride - self.pad if self.stride else output * self.size / self.outputs

    def end(self, output: Term) -> Term:
        if self.stride:
            last = self.start(output) + (self.taps - 1) * self.dilation
            return minimum(last + 1, self.size + self.pad)
        return ((output + 1) * self.size + self.outputs - 1) / self.outputs

    def count(self, output: Term, with_padding: bool) -> Term:
        start, end = self.start(output), self.end(output)
        return end - start if with_padding else minimum(end, self.size) - maximum(start, 0)

    def read(self) -> tuple[int, Term, Term, Term]:
        """Return the number of taps, and terms for a tap's output, input position and validity."""
        output = position(self.axis + 1, self.integer)
        place = self.start(output) + position(0, self.integer) * self.dilation
        exists = (place >= 0) & (place < minimum(self.end(output), self.size))
        return self.taps, output, place, exists

    def read_back(self) -> tuple[int, Term, Term, Term]:
        """Return the taps of a gradient as `read` does: the outputs that may cover a place."""
        place = position(self.axis + 1, self.integer)
        if self.stride:
            taps = ceil_div(self.taps, self.stride)
            first = maximum(place + (self.pad - self.taps + self.stride), 0) / self.stride
        else:
            taps, first = ceil_div(self.outputs, self.size) + 1, place * self.outputs / self.size
        output = first + position(0, self.integer)
        holds = (output < self.outputs) & (self.start(output) <= place) & (place < self.end(output))
        return taps, output, output, holds


def _windows(
    op: ir.Operation, image: ir.Value, pooled: ir.Value, *settings: list[int]
) -> list[_Windows]:
    """Return the windows along each pooled axis, the innermost first.

    `settings` are the size, stride, padding and dilation.
    """
    rank, sizes, outputs = 3 if "3d" in stem(op) else 2, shape_of(image), shape_of(pooled)
    found = []
    for number, axis in enumerate(range(len(sizes) - rank, len(sizes))):
        size, count = sizes[axis], outputs[axis]
        own = [(each or settings[0])[number % len(each or settings[0])] for each in settings]
        own = own or [smallest(ceil_div(size, count or 1) + 1, size)]
        found.append(_Windows(axis, size, count, *own))
    adaptive = (each.reach for each in found if not each.stride)
    add_guards(op.parent.parent, guards_to_fit(adaptive, 32, "a pool would be too large"))
    return found[::-1]


def _gathered(
    x: ir.Value, axis: int, size: int, taps: int, place: Term, finish: Callable[[Term], Term]
) -> ir.Value:
    """Emit a map that gathers each window's taps along a new first axis, and applies `finish`."""
    tensors, shape = Operands(), list(shape_of(x))
    coordinates = [position(n + 1) for n in range(len(shape))]
    coordinates[axis], shape[axis] = minimum(maximum(place, 0), shape[axis] - 1), size
    return tensors.tabulate(finish(tensors.fetch(x, coordinates)), (taps, *shape))


def _averaged(
    op: ir.Operation,
    x: ir.Value,
    windows: Sequence[_Windows],
    with_padding: bool = True,
    divisor: int | None = None,
) -> None:
    backward = stem(op).endswith("backward")
    for each in windows:
        taps, output, place, exists = each.read_back() if backward else each.read()
        # A divisor that is given applies once, along the first axis.
        given = divisor and (divisor if each is windows[0] else 1)
        share = given or maximum(each.count(output, with_padding), 1)

        def finish(value: Term, exists: Term = exists, share: Term | int = share) -> Term:
            value = value.widened()
            scaled = value / (share.to(value.dtype) if isinstance(share, Term) else share)
            return where(exists, scaled, 0)

        x = _gathered(x, each.axis, each.size if backward else each.outputs, taps, place, finish)
        r = Reducing("mean_pool", shape_of(x), [0])
        x = torch_ir.view(r.emit((r.input(x).apply("sum"), r.kept))[0], r.shape[1:])
    give(op.result, x)


@rules("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_mean(op: ir.Operation, x: ir.Value, _: object) -> None:
    pairs = list(zip(shape_of(x), shape_of(op.result)))
    if any(not new or old % new for old, new in pairs):
        _averaged(op, x, _windows(op, x, op.result))
        return
    r = Reducing("mean_pool", shape_of(x))
    r.spans = [old // new for old, new in pairs]
    r.replace(op.results, (r.input(x).apply("sum") / r.count, r.kept))


@rules("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_mean_gradient(op: ir.Operation, dy: ir.Value, x: ir.Value) -> None:
    _averaged(op, dy, _windows(op, x, dy))


@rules("avg_pool2d", "avg_pool3d")
def _mean(op: ir.Operation, x: ir.Value, *settings: Any) -> None:
    if dtype_of(x).is_float:
        _averaged(op, x, _windows(op, x, op.result, *settings[:3]), *settings[4:])


@rules("avg_pool2d_backward", "avg_pool3d_backward")
def _mean_gradient(op: ir.Operation, dy: ir.Value, x: ir.Value, *settings: Any) -> None:
    _averaged(op, dy, _windows(op, x, dy, *settings[:3]), *settings[4:])


@rules(
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
)
def _maximum(op: ir.Operation, x: ir.Value, *settings: Any) -> None:
    wanted, pitch = any(any(value.uses) for value in list(op.results)[1:]), 1
    found = [x]
    for each in _windows(op, x, op.results[0], *settings[: 0 if "adaptive" in stem(op) else 4]):
        found = _maximum_along(each, pitch if wanted else None, *found)
        pitch *= each.size
    for old, new in zip(op.results, found):
        give(old, new)


def _maximum_along(
    windows: _Windows, pitch: int | None, x: ir.Value, indices: ir.Value | None = None
) -> list[ir.Value]:
    """Emit max pooling along one axis. With a `pitch`, also return the flat index.

    As in torch, the index is that of the first maximum, or of the last NaN.
    """
    taps, _, place, exists = windows.read()
    gather = partial(_gathered, axis=windows.axis, size=windows.outputs, taps=taps, place=place)
    values = gather(x, finish=lambda v: where(exists, wide(v), v.dtype.limits[0]))
    r = Reducing("max_pool", shape_of(values), [0])
    results = [best := (value := r.input(values)).apply("max")]
    if pitch:
        moved = place.to(index_type(pitch * windows.size)) * pitch

        def index(inner: Term) -> Term:
            return where(exists, moved if indices is None else moved + inner.to(moved.dtype), -1)

        at = r.input(gather(x if indices is None else indices, finish=index))
        first = where(value.eq(best) & (at >= 0), at, at.dtype.limits[1]).apply("min")
        results.append(where(best.is_nan(), where(value.is_nan(), at, -1).apply("max"), first))
    return [torch_ir.view(v, r.shape[1:]) for v in r.emit(*((term, r.kept) for term in results))]
