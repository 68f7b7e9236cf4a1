"""ONNX's elementwise operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.passes.frontend.onnx.element_types import cast, dtype_of
from stridewise.passes.frontend.onnx.table import Node, choice, operator

_UNARY = {"Not": "logical_not", "BitwiseNot": "bitwise_not", "IsNaN": "isnan"} | {
    name: name.lower()
    for name in """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Reciprocal
    Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh
    """.split()  # noqa: SIM905
}
_BINARY: dict[str, Any] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Equal": torch.eq,
    "Less": torch.lt,
    "Greater": torch.gt,
    "LessOrEqual": torch.le,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
}
_VARIADIC: dict[str, Any] = {"Max": torch.maximum, "Min": torch.minimum, "Sum": torch.add}


def _enter(name: str, function: Callable[..., Tensor], inputs: int | None) -> None:
    """Enter one of torch's functions, behind a signature that takes no attributes."""
    if inputs == 1:
        operator(name)(lambda x, /: function(x))
    elif inputs == 2:
        operator(name, takes_number=True)(lambda a, b, /: function(a, b))
    else:
        operator(name)(lambda *given: functools.reduce(function, given))


for _name, _own in _UNARY.items():
    _enter(_name, getattr(torch, _own), 1)
for _inputs, _table in (2, _BINARY), (None, _VARIADIC):
    for _name, _function in _table.items():
        _enter(_name, _function, _inputs)


@operator("Identity")
def _identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout", deciding=["training_mode"])
def _dropout(
    x: Tensor, ratio: Any = None, training_mode: Any = False, *, seed: int = 0, node: Node
) -> Any:
    choice("training_mode", bool(training_mode), {False: None})
    return (
        (x, torch.ones_like(x, dtype=torch.bool if node.opset >= 10 else None))
        if node.gives(1)
        else x
    )


@operator("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, dtype_of(to), saturate)


@operator("CastLike")
def _cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, like.dtype, saturate)


@operator("Div", takes_number=True)
def _divide(a: Tensor, b: Any) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@operator("Mod", takes_number=True)
def _modulo(a: Tensor, b: Any, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow", takes_number=True)
def _power(x: Tensor, exponent: Any) -> Tensor:
    return torch.pow(x, exponent).to(x.dtype)


@operator("BitShift")
def _shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    function = choice(
        "direction", direction, {"LEFT": Tensor.__lshift__, "RIGHT": Tensor.__rshift__}
    )
    return function(x, by)  # type: ignore[no-any-return]


@operator("Mean")
def _mean(*given: Tensor) -> Tensor:
    return functools.reduce(torch.add, given) / len(given)


@operator("Where")
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("Sign")
def _sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()


@operator("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


@operator("Clip", either=["min", "max"])
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = (each[0] if isinstance(each, list) else each for each in (min, max))
    if isinstance(low, Tensor) != isinstance(high, Tensor) and not (low is None or high is None):
        return x.clamp(min=low).clamp(max=high)
    return x if low is None and high is None else torch.clamp(x, low, high)


@operator("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("PRelu")
def _parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def _thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@operator("Elu")
def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@operator("Selu")
def _selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return gamma * functional.elu(x, alpha)


@operator("Celu")
def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@operator("Gelu", "com.microsoft.Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@operator("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@operator("Swish")
def _swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@operator("Shrink")
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


for _name in "HardSwish", "Mish", "Softplus", "Softsign":
    _enter(_name, getattr(functional, _name.lower()), 1)
