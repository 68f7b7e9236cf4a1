"""Decomposes torch's `_foreach` ops, of which optimizers are made, into an op for each tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# These take other arguments than the function of the same name, or have none.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "zero": torch.zeros_like,
}
_NAMES = """
    abs add ceil clamp_max clamp_min cos div exp expm1 floor lerp log log1p max mul neg pow
    reciprocal round rsqrt sigmoid sign sin sqrt sub tanh
""".split()  # noqa: SIM905


def foreach_rewrites() -> dict[Any, Callable[..., Any]]:
    """Return a decomposition for each functional `_foreach` op."""
    functions = {name: getattr(torch, name) for name in _NAMES} | _FUNCTIONS
    return {
        op: partial(_for_each, function)
        for name, function in functions.items()
        for op in getattr(aten, f"_foreach_{name}").op_overloads()
        # The factors of `addcmul.Tensor` are one tensor, with an element for each of the list.
        if not (op._schema.is_mutable or (name.startswith("addc") and op._overloadname == "Tensor"))
    }


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(each) for each in args if isinstance(each, list | tuple))
    columns = (each if isinstance(each, list | tuple) else [each] * count for each in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]
