"""Recurrent layers: one kernel runs all the steps of a sequence, so its length may be dynamic.

The input's projection is a GEMM beforehand. A step projects the hidden state, and applies a *cell*.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import F32
from stridewise.core.sizes import dimensions
from stridewise.core.spec import TensorSpec, dense
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.builder import Buffer, Builder, Value
from stridewise.passes.ir.index import Index, ceil_div
from stridewise.passes.ir.terms import operand
from stridewise.passes.kernels.elementwise.formulas import FORMULAS
from stridewise.passes.kernels.op import FixedOrderOp
from stridewise.passes.kernels.verifying import expect

# The weights come in blocks of this many hidden units.
BLOCK = 16


class Cell(NamedTuple):
    """`step(f, x, h, states)` gives the new states, the hidden one first.

    `x` and `h` are each gate's projections of the input and the hidden state. They are terms or
    tensors, and `f` holds the activations for those.
    """

    gates: int
    states: int
    step: Callable[..., list[Any]]


def _lstm(f: Any, x: Sequence[Any], h: Sequence[Any], states: Sequence[Any]) -> list[Any]:
    taken, given, kept = (f.sigmoid(x[gate] + h[gate]) for gate in range(3))
    memory = kept * states[1] + taken * f.tanh(x[3] + h[3])
    return [given * f.tanh(memory), memory]


def _gru(f: Any, x: Sequence[Any], h: Sequence[Any], states: Sequence[Any]) -> list[Any]:
    kept, reset = (f.sigmoid(x[gate] + h[gate]) for gate in range(2))
    return [(1 - kept) * f.tanh(x[2] + reset * h[2]) + kept * states[0]]


# The gates are in ONNX's order.
CELLS = {
    "lstm": Cell(4, 2, _lstm),
    "gru": Cell(3, 1, _gru),
    "tanh": Cell(1, 1, lambda f, x, h, _: [f.tanh(x[0] + h[0])]),
    "relu": Cell(1, 1, lambda f, x, h, _: [f.relu(x[0] + h[0])]),
}


@dataclass(frozen=True)
class Recurrence:
    """A layer in f32. Its operands are the projected input, weights, bias and first states."""

    cell: str
    directions: int
    steps: int
    batch: int
    hidden: int

    @property
    def gates(self) -> int:
        """The number of projections of the hidden state."""
        return CELLS[self.cell].gates

    @property
    def states(self) -> int:
        """The number of states."""
        return CELLS[self.cell].states

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        """The operands, and then the result: every state after every step."""
        ways, steps, batch, hidden = self.directions, self.steps, self.batch, self.hidden
        shapes = {
            "input": (ways, steps, batch, self.gates * hidden),
            "weights": (ways, ceil_div(hidden, BLOCK), hidden, self.gates, BLOCK),
            "bias": (ways, self.gates * hidden),
            "first": (self.states, ways, batch, hidden),
            "states": (self.states, ways, steps, batch, hidden),
        }
        return tuple(dense(name, shape, F32) for name, shape in shapes.items())

    @property
    def dispatch(self) -> Dispatch:
        """The name and tensors of the launch."""
        name = f"recur_{self.cell}_{dimensions(self.specs[-1].shape[1:])}"
        flops = 2 * self.specs[0].elements * self.hidden
        return Dispatch.over(name, "compute", self.specs, flops=flops)

    def offset(self, tensor: int, *coordinates: Index) -> Index:
        """Return the place of an element in one of `specs`."""
        return sum(n * step for n, step in zip(coordinates, self.specs[tensor].strides))

    def advance(
        self,
        b: Builder,
        buffers: Sequence[Buffer],
        at: tuple[Index, Index, Index, Index],
        sums: Sequence[Value],
        old: Sequence[Value],
        count: Index | None = None,
    ) -> list[Value]:
        """Emit the cell for the units `at` (direction, step, row, unit), and store the new states.

        `sums` are the gates' products with the hidden state. Only `count` of their lanes exist.
        """
        (way, step, row, unit), (x, _, bias, _, result), lanes = at, buffers, sums[0].lanes
        units = [gate * self.hidden + unit for gate in range(self.gates)]
        given = [b.load(x, self.offset(0, way, step, row, n), lanes, count) for n in units]
        biases = (b.load(bias, self.offset(2, way, n), lanes, count) for n in units)
        values = [*given, *map(b.add, sums, biases), *old]
        terms = [operand(number, F32) for number in range(len(values))]
        parts = terms[: self.gates], terms[self.gates : -self.states], terms[-self.states :]
        formulas = CELLS[self.cell].step(SimpleNamespace(**FORMULAS), *parts)
        new = b.evaluate(formulas, dict(zip(terms, values)))
        for number, value in enumerate(new):
            b.store(value, result, self.offset(4, number, *at), count)
        return new


@dataclass(frozen=True, kw_only=True)
class RecurrenceOp(FixedOrderOp):
    """A recurrent layer in the IR."""

    name = "stridewise.recurrence"

    cell: str

    def problem(self) -> Recurrence:
        inputs, *_, first = map(torch_ir.shape_of, self.operands)
        return Recurrence(self.cell, *inputs[:3], first[3])  # type: ignore[call-arg]

    def result_types(self) -> list[torch_ir.TensorType]:
        return [torch_ir.tensor_type(self.problem().specs[-1].shape, F32)]

    def verify(self) -> None:
        expect(self.cell in CELLS, f"there is no cell {self.cell!r}")
        for value, spec in zip(self.operands, self.problem().specs[:-1], strict=True):
            expect(torch_ir.type_of(value) == (spec.shape, F32), f"it needs {spec}")
