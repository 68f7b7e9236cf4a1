"""The op and problem of the ragged reorder, from [request][table][ad] to [table][request][ad].

A *block* is what one request holds for one table: a segment for each of its ads, or with broadcast
one segment for all of them. Blocks are contiguous before and after the reorder.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from stridewise.core.dtypes import signed
from stridewise.core.sizes import Symbol
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import flat_spec
from stridewise.passes.kernels.op import FixedOrderOp
from stridewise.passes.kernels.verifying import expect
from stridewise.passes.signatures.reorder import Reordering, Shape

T = TypeVar("T")
# The last five of the `Sizes`, which a generator chooses for each call.
WorkSplit = tuple[int, int, int, int, int]
# A symbol has 32 bits, so the counts of values and results are each two digits in this base.
_BASE = 2**30


class Sizes(NamedTuple, Generic[T]):
    """A reorder's shape, and how its work is shared out."""

    requests: T
    tables: T
    ads: T
    broadcast: T
    values: T
    results: T
    workgroups: T
    # On a CPU, the blocks in a tile, and whether stores bypass the cache.
    requests_each: T
    tables_each: T
    streaming: T
    # On a GPU, the threads that share a block.
    threads_each: T


_DIGITS = "values_high", "values", "results_high", "results"
_NAMES = *Sizes._fields[:4], *_DIGITS, *Sizes._fields[6:]
SYMBOLS = tuple(Symbol(name, example=int("high" not in name), low=0) for name in _NAMES)


def symbol_values(shape: Shape, split: WorkSplit) -> tuple[int, ...]:
    """Return the value of each of the `SYMBOLS` for one call."""
    return shape[:4] + divmod(shape[4], _BASE) + divmod(shape[5], _BASE) + split


def symbolic_sizes() -> Sizes[int]:
    """Return the sizes of a reorder that serves every shape, in terms of the `SYMBOLS`."""
    n = {symbol.name: symbol.size for symbol in SYMBOLS}
    return Sizes(*(n[name] + n.get(f"{name}_high", 0) * _BASE for name in Sizes._fields))


@dataclass(frozen=True)
class ReorderProblem:
    """A reorder, described by the widths of its values and offsets, and by its sizes."""

    kind: Reordering
    sizes: Sizes[int]

    @property
    def tensors(self) -> dict[str, tuple[int, int]]:
        """Each tensor's element count and element size in bytes: the inputs, then two results."""
        n, kind = self.sizes, self.kind
        sources = n.ads + n.broadcast * (n.requests - n.ads)
        every = {
            "offsets": (sources * n.tables + 1, kind.offset_bytes),
            "values": (n.values, kind.value_bytes),
            "reordered_offsets": (n.ads * n.tables + 1, kind.offset_bytes),
            "batch_offsets": (n.requests + 1, 4),
            "results": (n.results, kind.value_bytes),
            "faults": (1, 4),
        }
        return {name: tensor for name, tensor in every.items() if tensor[1]}

    def words(self, most_bytes: int = 4) -> dict[str, TensorSpec]:
        """Describe each tensor as integers of at most `most_bytes`. Every target has 32 bits."""
        return {
            name: flat_spec(name, n * max(size // most_bytes, 1), signed(8 * min(size, most_bytes)))
            for name, (n, size) in self.tensors.items()
        }


@dataclass(frozen=True, kw_only=True)
class ReorderOp(FixedOrderOp):
    """The ragged reorder in the IR.

    It takes the inputs as words, and a cleared flag that it sets if the offsets are invalid.
    """

    name = "stridewise.reorder"

    value_bytes: int
    offset_bytes: int
    optimized: bool
    sizes: tuple[int, ...]

    def result_types(self) -> list[torch_ir.TensorType]:
        *_, results, faults = self.problem().words().values()
        return [torch_ir.tensor_type(spec.shape, spec.dtype) for spec in (results, faults)]

    def problem(self) -> ReorderProblem:
        kind = Reordering(self.value_bytes, self.offset_bytes, self.optimized)
        return ReorderProblem(kind, Sizes(*self.sizes))

    def verify(self) -> None:
        *inputs, _, faults = self.problem().words().values()
        wanted = [torch_ir.tensor_type(spec.shape, spec.dtype) for spec in (*inputs, faults)]
        expect([*map(torch_ir.type_of, self.operands)] == wanted, f"its operands must be {wanted}")
