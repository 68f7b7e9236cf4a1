"""The signature of a ragged reorder in which all requests are alike, as in FBGEMM's benchmark.

The op takes ragged segments that are ordered by (request, table, ad), and orders them by (table,
request, ad). With broadcast, a request has one segment for each table, which all its ads get.

One launch checks the offsets, and the next moves the data. On the CPU, a call starts the kernels
itself, since IREE's VM would take longer than a small reorder. The optimized variant moves vectors,
lets a short segment's store overrun into what it writes next, and bypasses the cache for results
above 16 MiB. On a GPU it fits the number of threads for a segment to the mean length.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch

from stridewise.core.dtypes import I32, I64, KERNEL_FLOATS, DType, signed
from stridewise.core.spec import TensorSpec
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.machine import require_memory
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import dtype_name, empty, torch_dtype

VALUE_TYPES = (*KERNEL_FLOATS, I32, I64)
# The factor is odd, so that its multiples repeat as seldom as the type allows.
_SCRAMBLE = 40503


@dataclasses.dataclass(frozen=True)
class Reordering:
    """The static parameters of a reorder's binary, which serves every shape.

    Where `offset_bytes` is 0, each segment is a single value: a length.
    """

    value_bytes: int
    offset_bytes: int
    optimized: bool = True

    @property
    def name(self) -> str:
        """The name of the binary, such as `reorder_indices_32bit`."""
        op = "indices" if self.offset_bytes else "lengths"
        return f"reorder_{op}_{8 * self.value_bytes}bit{'' if self.optimized else '_baseline'}"


class Shape(NamedTuple):
    """The sizes of one reorder call. `values` and `results` count elements in and out."""

    requests: int
    tables: int
    # This counts the ads of all requests together.
    ads: int
    broadcast: bool
    values: int
    results: int


def value_dtype(value: torch.dtype | str) -> torch.dtype:
    """Return the torch dtype for `value`, or raise unless a reorder can move that dtype."""
    return fields.float_dtype(value, VALUE_TYPES)


@dataclasses.dataclass(frozen=True)
class ReorderSignature(Signature):
    """A reorder of `batch` requests of `ads` ads, with `length` indices for each of `tables`.

    With no `length`, it is the lengths that are reordered. Tensors are integers of `dtype`'s size.
    """

    shares_binary, has_portable_ir = True, False

    batch: int
    tables: int
    ads: int
    length: int | None
    broadcast: bool = False
    dtype: str = "int32"

    def __post_init__(self) -> None:
        for name in ("batch", "tables", "ads", *["length"] * (self.length is not None)):
            fields.integer(name, getattr(self, name), 1)
        if self.batch * self.ads >= 2**31:
            raise InvalidValueError("batch x ads must be below 2^31, as batch offsets are int32")
        object.__setattr__(self, "dtype", dtype_name(value_dtype(self.dtype)))

    @property
    def shape(self) -> Shape:
        """The sizes of a call with this signature."""
        blocks, length = self.batch * self.tables, self.length or 1
        values = blocks * length * (1 if self.broadcast else self.ads)
        ads = self.batch * self.ads
        results = ads * self.tables * length
        return Shape(self.batch, self.tables, ads, self.broadcast, values, results)

    def reordering(self, optimized: bool) -> Reordering:
        """Return the static parameters of the optimized or the baseline binary."""
        offset_bytes = 4 if self.shape.results < 2**31 else 8
        return Reordering(self._value_bytes, offset_bytes if self.length else 0, optimized)

    @property
    def _value_bytes(self) -> int:
        return torch_dtype(self.dtype).itemsize

    @property
    def name(self) -> str:
        op, length = ("indices", f" len{self.length}") if self.length else ("lengths", "")
        sizes = f"b{self.batch} t{self.tables} a{self.ads}{length}"
        return f"reorder {op} {sizes}{' broadcast' * self.broadcast} {DType(self.dtype).short}"

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        shape = self.shape
        requests = _flat("batch_offsets", self.batch + 1, 4)
        values = _flat("values", shape.values, self._value_bytes)
        if not self.length:
            return values, requests
        width = self.reordering(True).offset_bytes
        before = _flat("offsets", shape.values // self.length + 1, width)
        after = _flat("reordered_offsets", shape.results // self.length + 1, width)
        return before, values, after, requests

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        return _flat("reordered", self.shape.results, self._value_bytes), _flat("faults", 1, 4)

    @property
    def flops(self) -> int:
        return 0

    def sample_args(self, seed: int = 0) -> tuple[torch.Tensor, ...]:
        specs = self.arguments
        require_memory(sum(spec.nbytes for spec in specs), "the arguments")
        steps = {"values": _SCRAMBLE + 2 * seed, "batch_offsets": self.ads}
        tensors = tuple(map(empty, specs))
        for spec, tensor in zip(specs, tensors):
            numbers = np.arange(spec.elements, dtype=np.int64 if spec.nbytes >> 31 else np.int32)
            step = np.array(steps.get(spec.name, self.length)).astype(spec.dtype)
            np.multiply(numbers, step, out=tensor.numpy(), casting="unsafe")
        return tensors

    def module(self) -> torch.nn.Module:
        raise UnsupportedError("torch has no ragged reorder, and so there is no graph of one")

    def reference(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the exact results. Since all requests are alike, the reorder is a transpose."""
        values, length = args[1 if self.length else 0], self.length or 1
        by_request = values.view(self.batch, self.tables, -1, length).expand(-1, -1, self.ads, -1)
        return by_request.transpose(0, 1).reshape(-1), values.new_zeros(1, dtype=torch.int32)

    def to_json(self) -> dict[str, Any]:
        return self._fields_as_json("reorder")


def _flat(name: str, elements: int, nbytes: int) -> TensorSpec:
    return TensorSpec(name, (elements,), signed(8 * nbytes), (0,))
