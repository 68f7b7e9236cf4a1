"""Scatter: writes or accumulates updates into the rows of a tensor, in place.

Updates that could hit the same row are applied in order by one worker, their *owner*. So repeated
indices cause no race, and need no atomics.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import BOOL, U8
from stridewise.core.sizes import dimensions
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import Index
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.ir.terms import Term, constant, index_type, operand
from stridewise.passes.kernels.generator import Generator, T
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.op import KernelOp
from stridewise.passes.kernels.reduction.problem import COMBINE
from stridewise.passes.kernels.verifying import expect, expect_equal


@dataclass(frozen=True)
class Scatter:
    """A scatter of `updates` into the rows of `base` that `rows` names.

    The updates form a `grid` of (outer, turns, inner) rows, and only those along `turns` can
    collide. `combining` names a reduction in `COMBINE`, or is empty to overwrite. A negative row
    is skipped.
    """

    base: TensorSpec
    rows: TensorSpec
    updates: TensorSpec
    grid: tuple[int, ...]
    combining: str

    @property
    def width(self) -> int:
        """The number of elements in a row."""
        return self.updates.elements // self.rows.elements

    @property
    def owners(self) -> int:
        """The number of independent sequences of updates: one for each (outer, inner)."""
        return self.grid[0] * self.grid[2]

    @property
    def dispatch(self) -> Dispatch:
        """The launch that takes the rows and the updates, and writes the base."""
        name = f"scatter_{dimensions((self.rows.elements, self.width))}"
        moved = self.rows.nbytes + (2 + bool(self.combining)) * self.updates.nbytes
        specs = self.rows, self.updates, self.base
        return Dispatch(name, "copy", flops=0, bytes=moved, operands=specs)

    def combined(self, b: Builder, old: Value, new: Value) -> Value:
        """Emit what an element becomes by one update."""
        dtype = U8 if self.base.dtype == BOOL else self.base.dtype
        names = [operand(n, dtype) for n in (0, 1)]
        return b.evaluate([COMBINE[self.combining](*names)], dict(zip(names, (old, new))))[0]

    def turns(self, b: Builder, owner: Index, rows: Buffer) -> Iterator[tuple[Index, Index]]:
        """Emit a loop over an owner's updates, and yield (update, row)."""
        _, turns, inner = self.grid
        for turn in b.loop(turns):
            number = (owner // inner * turns + turn) * inner + owner % inner
            given = {(named := operand(0, rows.dtype)): (row := b.load(rows, number))}
            with b.when(b.evaluate([named >= 0], dict(given))[0]):
                yield number, b.from_integer(row, self.base.elements // self.width)

    def put(
        self,
        b: Builder,
        updates: Buffer,
        source: Index,
        base: Buffer,
        at: Index,
        lanes: int = 1,
        count: Index | None = None,
    ) -> None:
        """Emit the write of the update at `source` to `base` at `at`, combining if asked to."""
        value = b.load(updates, source, lanes, count)
        if self.combining:
            value = self.combined(b, b.load(base, at, lanes, count), value)
        b.store(value, base, at, count)


@dataclass(frozen=True, kw_only=True)
class ScatterOp(KernelOp):
    """A scatter in the IR. Its operands are flat: the base, each update's row, and the updates."""

    name = "stridewise.scatter"

    grid: tuple[int, ...]
    combining: str

    def problem(self) -> Scatter:
        base, rows, updates, _ = self.specs("base", "rows", "updates", "result")
        return Scatter(base, rows, updates, self.grid, self.combining)

    def verify(self) -> None:
        super().verify()
        problem = self.problem()
        expect(self.combining in ("", *COMBINE), f"it cannot combine by {self.combining!r}")
        same_dtype = problem.base.dtype == problem.updates.dtype
        expect(same_dtype, "its updates must have the base's dtype")
        expect_equal(problem.rows.shape, (math.prod(self.grid),), "the shape of the rows")
        expect_equal(self.shape, problem.base.shape, "the result's shape")


class ScatterGenerator(Generator[Scatter, T]):
    """The base of each backend's scatter generator, which supplies only the kernel's loops."""

    family = Scatter

    @abstractmethod
    def loops(self, problem: Scatter) -> Loops:
        """Return the kernel's body, whose buffers are the rows, the updates and the base."""

    def lower(
        self, library: KernelLibrary, problem: Scatter, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        base, *others = operands
        kernel = Launch(problem, problem.dispatch, self.loops(problem))
        return library.launch(kernel, [*others, base])


def scattered(
    base: ir.Value,
    tensors: Operands,
    coordinates: Sequence[Term],
    updates: ir.Value,
    combining: str = "",
    axis: int | None = None,
) -> ir.Value:
    """Emit a scatter of `updates` into `base`, and return the updated tensor.

    `coordinates` index the base's leading axes, and are evaluated at each position along the
    leading axes of `updates`. With an `axis`, only updates that differ along it alone can collide.
    """
    shape, sizes = torch_ir.shape_of(base), torch_ir.shape_of(updates)
    if 0 in (*sizes, *shape):
        return base
    grid = sizes[: len(sizes) - len(shape) + len(coordinates)]
    row = constant(0, index_type(math.prod(shape)))
    for size, coordinate in zip(shape, coordinates):
        row = row * size + coordinate.to(row.dtype)
    rows = tensors.tabulate(row, grid)
    flat = [torch_ir.view(v, [math.prod(torch_ir.shape_of(v))]) for v in (base, rows, updates)]
    first, end = (0, len(grid)) if axis is None else (axis, axis + 1)
    merged = tuple(map(math.prod, (grid[:first], grid[first:end], grid[end:])))
    op = ScatterOp.in_logical_order(flat[0], *flat, grid=merged, combining=combining)
    return torch_ir.view(op.emit(), shape)
