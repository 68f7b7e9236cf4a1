"""Parses the arguments of an ATen call, as torch.profiler records them and BOO repeats them."""

import ast
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stridewise.core.permutation import Permutation
from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads.outcome import SkipOp, quoted

_DTYPES = {"float": "float32", "c10::half": "float16", "c10::bfloat16": "bfloat16"}
_NOT_TENSORS = ("", "scalar", "scalarlist")
_UNRECORDED = object()
COLUMNS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")


class TraceOperand(NamedTuple):
    """The metadata of a recorded tensor. `kind` is the profiler's dtype name, in lower case."""

    shape: tuple[int, ...]
    kind: str
    strides: tuple[int, ...]

    @property
    def is_channels_last(self) -> bool:
        """Whether torch takes the tensor as channels-last. Even a size-1 axis's stride counts."""
        rank = len(self.shape)
        last, first = Permutation.channels_last(rank), Permutation.identity(rank)
        exact = last.strides(self.shape) == self.strides != first.strides(self.shape)
        return rank > 3 and (exact or Permutation.of_strides(self.shape, self.strides) == last)

    @property
    def order(self) -> Permutation:
        """The order of the axes in memory, preferring channels-last where torch would."""
        if self.is_channels_last:
            return Permutation.channels_last(len(self.shape))
        return Permutation.of_strides(self.shape, self.strides)

    def with_rank(self, rank: int) -> "TraceOperand":
        """Return the operand with leading axes of size 1 added, up to at least `rank` axes."""
        more = rank - len(self.shape)
        outer = (math.prod(self.shape),) * more
        return self._replace(shape=(1,) * more + self.shape, strides=outer + self.strides)


class Call:
    """The arguments of one ATen call, by their names in the op's schema."""

    def __init__(self, name: str, columns: Sequence[str]) -> None:
        """Parse the text of a list for each of `COLUMNS`. The last two may be empty."""
        self.name, self.warnings = name, list[str]()
        declared = getattr(torch.ops.aten, name.removeprefix("aten::")).default._schema.arguments
        self._values = {a.name: a.default_value for a in declared if a.has_default_value()}
        self._values |= {a.name: None for a in declared if str(a.type) == "Optional[Tensor]"}
        dims, kinds, strides, numbers = (_listed(*each) for each in zip(COLUMNS, columns))
        if not strides:
            self.warnings.append("no strides were recorded, so tensors are taken as contiguous")
        if any(len(column) not in (0, len(dims)) for column in (strides, numbers)):
            raise InvalidValueError(f"the lists of {name} must have one entry for each argument")
        for at, (argument, shape, kind) in enumerate(zip(declared, dims, kinds)):
            # Early releases name a number's type, such as `Int`, as they do a tensor's.
            takes_tensors = "Tensor" in str(argument.type)
            if (kind := str(kind).lower()) not in _NOT_TENSORS and takes_tensors:
                self._values[argument.name] = _operand(shape, kind, strides[at] if strides else ())
            elif numbers and numbers[at] != "":
                self._values[argument.name] = _literal(argument.name, str(numbers[at]).title())
            elif kind not in _NOT_TENSORS:
                self._values[argument.name] = _UNRECORDED

    def get(self, *names: str) -> Any:
        """Return the first of these arguments that the call has, or None. Raise if unrecorded."""
        name = next((name for name in names if name in self._values), None)
        if name and self._values[name] is _UNRECORDED:
            raise self._lacking(name)
        return self._values[name] if name else None

    def value(self, *names: str) -> Any:
        """Return the first of these arguments that the call has, which must be a non-tensor."""
        if (found := self.get(*names)) is None or isinstance(found, TraceOperand):
            raise self._lacking(names[0])
        return found

    def _lacking(self, name: str) -> InvalidValueError:
        return InvalidValueError(
            f"{self.name} has no value for {name}; torch records those from release 2.1 on"
        )

    def tensor(self, *names: str) -> TraceOperand:
        """Return the first of these arguments that the call has, which must be a tensor.

        An empty tensor makes the call a skipped one.
        """
        if not isinstance(found := self.get(*names), TraceOperand):
            raise InvalidValueError(f"{self.name} has no tensor for {names[0]}")
        if 0 in found.shape:
            raise self.skip("an empty tensor is not implemented")
        return found

    def dtype(self, *tensors: TraceOperand) -> str:
        """Return the tensors' common dtype, or skip the call if it is mixed or unsupported."""
        kinds = sorted({tensor.kind for tensor in tensors})
        if len(kinds) > 1 or kinds[0] not in _DTYPES:
            raise self.skip(f"{' with '.join(kinds)} is not implemented; only f32, f16 or bf16")
        return _DTYPES[kinds[0]]

    def skip(self, reason: str) -> SkipOp:
        """Return the exception that reports this call as not implemented."""
        return SkipOp(self.name, reason)


def _literal(label: str, text: str) -> Any:
    """Parse a Python literal, without calling or looking up anything in it."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise InvalidValueError(f"{label} must be plain data, got {quoted(text)}") from None


def _listed(label: str, text: str) -> Sequence[Any]:
    if not isinstance(found := _literal(label, text or "[]"), list | tuple):
        raise InvalidValueError(f"{label} must be a list, got {quoted(text)}")
    return found


def _operand(shape: Any, kind: str, strides: Any) -> TraceOperand:
    lists = isinstance(shape, list | tuple) and isinstance(strides, list | tuple)
    if not lists or any(type(n) is not int or n < 0 for n in (*shape, *strides)):
        raise InvalidValueError(f"sizes and strides must be integers, got {quoted(str(shape))}")
    if len(strides) not in (0, len(shape)):
        raise InvalidValueError(f"the strides {strides} do not fit the shape {shape}")
    usual = Permutation.identity(len(shape)).strides(shape)
    return TraceOperand(tuple(shape), kind, tuple(strides) or usual)
