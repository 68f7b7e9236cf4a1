"""Values that are known while tracing: small constants, and arithmetic on shapes.

An exported graph computes its shapes with ordinary operators. Those never become kernels here: they
run on numpy arrays, whose elements may be torch's symbolic numbers.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.fake_tensors import untraced
from stridewise.passes.frontend.onnx.table import OPERATORS, Node
from stridewise.passes.frontend.symbolic import SYMBOLIC
from stridewise.passes.signatures.tensors import as_array, as_tensor

# A larger result is data, which our kernels compute.
MOST_ELEMENTS = 1024
DEPENDS_ON_DATA = "its input `{}` decides a shape, and depends on the data"


@dataclass(frozen=True)
class Known:
    """A small tensor. If an element is symbolic, `array` holds objects, and `dtype` their type."""

    array: Any
    dtype: Any

    @classmethod
    def of(cls, values: Any, dtype: Any = None) -> "Known":
        """Wrap an array, or a list of numbers of which some may be symbolic."""
        if isinstance(values, list | tuple):
            flat = np.empty(len(values), object)
            for at, value in enumerate(values):
                flat[at] = value
            values = flat
        if values.dtype == object:
            for place, value in np.ndenumerate(values):
                if isinstance(value, SYMBOLIC) and value.node.expr.is_number:
                    values[place] = (int if value.node.expr.is_integer else float)(value.node.expr)
            if not any(isinstance(each, SYMBOLIC) for each in values.flat):
                values = values.astype(dtype)
        return cls(values, np.dtype(dtype or values.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape, which is always static."""
        return tuple(self.array.shape)

    @property
    def is_symbolic(self) -> bool:
        """Whether an element depends on a dynamic size."""
        return bool(self.array.dtype == object)

    def numbers(self) -> Any:
        """Return the elements as nested lists of Python's numbers."""
        is_narrow = self.dtype.kind not in "biu" and not self.is_symbolic
        return (self.array.astype(float) if is_narrow else self.array).tolist()

    def elements(self) -> list[Any]:
        """Return the elements as a flat list of Python's numbers."""
        return Known(self.array.ravel(), self.dtype).numbers()  # type: ignore[no-any-return]

    @property
    def identity(self) -> str:
        """A text that is equal for equal values."""
        return f"{self.dtype} {self.shape} {self.elements()}"

    def tensor(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return the tensor with these elements."""
        if not self.array.size:
            return torch.empty(self.shape, dtype=dtype, device=device)
        if not self.is_symbolic and self.array.size > 1:
            return torch.tensor(self.numbers(), dtype=dtype, device=device)
        parts = [torch.full([1], value, dtype=dtype, device=device) for value in self.elements()]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(self.shape)


class Uniform(NamedTuple):
    """A constant whose elements are all one number."""

    number: float
    dtype: torch.dtype


class _Input(NamedTuple):
    """Marks a node's input among its arguments, as opposed to an attribute."""

    value: Any


def numbers_of(name: str, value: Any) -> Any:
    """Return an input that decides a shape as Python's numbers, or refuse it if it is not known."""
    if not isinstance(value, Known):
        raise UnsupportedError(DEPENDS_ON_DATA.format(name))
    return value.numbers()


def bound(
    node: Node, inputs: Sequence[Any], tensor: Callable[[Any], Any], key: Any = None
) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]:
    """Return a node's function and its arguments. `tensor` converts the inputs that it takes so."""
    entry = OPERATORS[node.op]
    call = entry.bound(node, [None if each is None else _Input(each) for each in inputs], key)
    if entry.takes_number and _is_number(node, *inputs[:2]):
        call.arguments[list(call.arguments)[1]] = inputs[1].elements()[0]
    for name, given in call.arguments.items():
        if isinstance(given, _Input) and name.endswith(entry.uniform) and _is_uniform(given.value):
            call.arguments[name] = Uniform(given.value.elements()[0], tensor(given.value).dtype)
        elif isinstance(given, _Input):
            is_known = name in entry.either and isinstance(given.value, Known)
            as_numbers = is_known or name in entry.deciding
            call.arguments[name] = (
                numbers_of(name, given.value) if as_numbers else tensor(given.value)
            )
        elif isinstance(given, tuple):
            call.arguments[name] = tuple(each and tensor(each.value) for each in given)
    return entry.function, call.args, call.kwargs


def _is_uniform(value: Any) -> bool:
    return isinstance(value, Known) and not value.is_symbolic and len({*value.elements()}) == 1


def _is_number(node: Node, first: Any, second: Any) -> bool:
    """Return whether an operand can be passed as a number, which the passes' patterns look for."""
    is_single = isinstance(second, Known) and second.array.size == 1 and second.dtype.kind != "b"
    return is_single and len(second.shape) <= (0 if node.op == "Gather" else len(first.shape))


def _quotient(a: Any, b: Any) -> Any:
    """Divide integers towards zero, as ONNX does."""
    return -(-a // b) if a < 0 else a // b


# These take numbers that may be symbolic. A comparison becomes a guard, unless ranges decide it.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": abs,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Sqrt": lambda x: torch.sym_sqrt(torch.sym_float(x)),
    "Reciprocal": lambda x: 1 / torch.sym_float(x),
    "Max": lambda *given: functools.reduce(torch.sym_max, given),
    "Min": lambda *given: functools.reduce(torch.sym_min, given),
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}
# These only move the elements of their first input, or for Concat of all.
_MOVES = (
    "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
)
# The input that says how large a result these have.
_GROWING = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}


def folded(node: Node, inputs: Sequence[Known | None]) -> list[Known] | None:
    """Return a node's results for known inputs, or None if kernels have to compute them."""
    if _is_large(node, inputs):
        return None
    if not any(each and each.is_symbolic for each in inputs):
        return list(map(Known.of, _evaluated(node, [each and each.array for each in inputs])))
    if node.op in _MOVES.split():
        return _moved(node, inputs)
    given = [each for each in inputs if each]
    dtype, function = given[-1].dtype, _ARITHMETIC.get(node.op)
    if node.op in ("Cast", "CastLike"):
        if node.op == "Cast":
            dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attributes["to"])
        given, function = (
            given[:1],
            {"b": bool, "i": torch.sym_int}.get(np.dtype(dtype).kind, _same),
        )
    elif node.op == "Div":
        function = _quotient if dtype.kind == "i" else operator.truediv
    elif compare := _COMPARISONS.get(node.op):
        dtype, function = np.bool_, lambda a, b: bool(compare(a, b))
    elif node.op == "ReduceProd" and len(given[0].shape) == 1:
        product = Known.of([math.prod(given[0].numbers())], given[0].dtype)
        return [
            Known(product.array.reshape([1] * node.attributes.get("keepdims", 1)), product.dtype)
        ]
    if not function or node.attributes.get("fmod"):
        return None
    arrays = np.broadcast_arrays(*(each.array for each in given))
    flat = (Known(array, each.dtype).elements() for array, each in zip(arrays, given))
    result = Known.of(list(map(function, *flat)), dtype)
    return [Known(result.array.reshape(arrays[0].shape), result.dtype)]


def _same(value: Any) -> Any:
    return value


def _is_large(node: Node, inputs: Sequence[Any]) -> bool:
    if node.op == "Range":
        start, limit, step = (each.numbers() for each in inputs)
        is_symbolic = any(each.is_symbolic for each in inputs)
        return is_symbolic or bool(abs(np.subtract(limit, start)) > abs(step) * MOST_ELEMENTS)
    if node.op not in _GROWING:
        return False
    sizes, elements = inputs[_GROWING[node.op]], inputs[0].array.size
    return bool(sizes.is_symbolic or math.prod(sizes.numbers()) * elements > MOST_ELEMENTS)


def _moved(node: Node, inputs: Sequence[Any]) -> list[Known] | None:
    """Move symbolic elements, by running the node on their positions."""
    count = len(inputs) if node.op == "Concat" else 1
    if any(each and each.is_symbolic for each in inputs[count:]):
        return None
    elements: list[Any] = []
    arrays = [each and each.array for each in inputs]
    for at, each in enumerate(inputs[:count]):
        arrays[at] = (np.arange(each.array.size) + len(elements)).reshape(each.shape)
        elements += each.elements()
    results = []
    for places in _evaluated(node, arrays):
        moved = Known.of([elements[at] for at in places.flat], inputs[0].dtype)
        results.append(Known(moved.array.reshape(places.shape), moved.dtype))
    return results


def _evaluated(node: Node, arrays: Sequence[Any]) -> list[Any]:
    """Run a node's entry in the table on constants."""

    def evaluate() -> list[Any]:
        inputs = [None if each is None else Known.of(each) for each in arrays]
        function, args, kwargs = bound(node, inputs, lambda each: as_tensor(each.array.copy()))
        made = function(*args, **kwargs)
        return [as_array(each) for each in (made if isinstance(made, tuple | list) else [made])]

    made = untraced(evaluate)
    return [each.astype(arrays[0].dtype) for each in made] if node.op == "Range" else made


# The operators that run on known values. Any other makes a tensor of them.
FOLDED = {*_ARITHMETIC, *_COMPARISONS, *_GROWING, *_MOVES.split()} | set(
    """
    And Cast CastLike Clip CumSum Div GatherElements IsInf IsNaN Not Or Pad Pow Range ReduceMax
    ReduceMin ReduceProd ReduceSum Round ScatterElements ScatterND Sign Xor
    """.split()  # noqa: SIM905
)
