"""Decides which ops fall back to torch, and reports them to the user."""

import warnings
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental.symbolic_shapes import free_symbols

from stridewise.core.dtypes import DTYPES
from stridewise.dynamo.nodes import aten, is_view, operands_of, tensors_in
from stridewise.errors import (
    FallbackWarning,
    OutOfRangeError,
    PassError,
    SimulationError,
    StridewiseError,
    UnsupportedError,
    ZeroDivisorError,
)
from stridewise.passes.frontend.graphs import origin_of_node
from stridewise.passes.frontend.randomness import draws_seeds
from stridewise.passes.signatures.tensors import dtype_name, is_expanded
from stridewise.passes.transforms.known_ops import why_unknown

_NAMESPACES = ("aten", "prims", "stridewise")

# These errors are always raised: the user's own pass, option or input is at fault, or the user
# has asked to be told.
NO_FALLBACK = (
    PassError,
    OutOfRangeError,
    ZeroDivisorError,
    SimulationError,
    FallbackWarning,
    torch.OutOfMemoryError,
    TorchDynamoException,
)

_reported: set[str] = set()


def computes_nothing(node: fx.Node) -> bool:
    """Return whether a node is bookkeeping, such as an assertion or a seed, or has no elements."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return not isinstance(node.target, torch._ops.HigherOrderOperator) and not tensors_in(node)
    if draws_seeds(node) or node.target.namespace not in _NAMESPACES:
        return draws_seeds(node)
    first = [] if node.target is aten.cat.default else operands_of(node)[:1]
    return all(map(_is_empty, tensors_in(node))) or any(map(_is_empty, first))


def _is_empty(tensor: torch.Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)


def depends_on_data(values: Any) -> bool:
    """Return whether any of these values holds a data-dependent (unbacked) symbol.

    torch names the symbols of the arguments' sizes s0, s1 and so on.
    """
    return any(not symbol.name.startswith("s") for symbol in free_symbols(values))


def obstacle(node: fx.Node, home: torch.device) -> str | None:
    """Return why an op cannot be compiled, or None if nothing shows without trying."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return "it is not an ATen op"
    if op.namespace not in _NAMESPACES:
        return "it is a custom op"
    if _is_random(node, op):
        return "it draws from torch's random number generator"
    if depends_on_data([n.meta.get("val") for n in (node, *node.all_input_nodes)]):
        return "its sizes or scalars depend on the data"
    for tensor in (*operands_of(node), *tensors_in(node)):
        if dtype_name(tensor.dtype) not in DTYPES:
            return f"stridewise does not support {dtype_name(tensor.dtype)}"
        if tensor.layout != torch.strided:
            return f"stridewise does not support {tensor.layout}"
    if not is_view(node) and any(map(is_expanded, tensors_in(node))):
        return "elements of its result share memory"
    # torch lets a 0-d operand stay on the CPU.
    for tensor in (*filter(torch.Tensor.dim, operands_of(node)), *tensors_in(node)):
        if tensor.device != home:
            return f"it has a tensor on {tensor.device}, and the graph runs on {home}"
    dtypes = {dtype_name(tensor.dtype) for tensor in (*operands_of(node), *tensors_in(node))}
    return why_unknown(str(op).removesuffix(".default"), dtypes)


def _is_random(node: fx.Node, op: "torch._ops.OpOverload[..., object]") -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    # Attention ops carry the tag even without dropout.
    declared = op._schema.arguments
    values = {argument.name: argument.default_value for argument in declared}
    values |= dict(zip(values, node.args)) | dict(node.kwargs)
    return bool(values.get("dropout_p") != 0)


def subject_of(node: fx.Node) -> str:
    """Name an op for a warning: by its line of source, and a convolution by its shapes too."""
    subject = str(node.target)
    if "conv" in subject:
        subject += f" on {' and '.join(str(tuple(t.shape)) for t in operands_of(node))}"
    if source := origin_of_node(node).source:
        subject += f" at {source}"
    return subject


def report_failure(subject: str, error: Exception, strict: bool) -> None:
    """Warn that `subject` falls back to torch because one of our stages raised `error`.

    It raises instead if `strict` is set, or if the error is one that the user must see.
    """
    if isinstance(error, NO_FALLBACK) or (strict and isinstance(error, StridewiseError)):
        raise error
    report(subject, reason_for(error), strict, again=True)


def reason_for(error: Exception) -> str:
    """Return an error as the reason in a fallback warning."""
    return str(error) if isinstance(error, StridewiseError) else f"stridewise failed with {error!r}"


def report(subject: str, reason: str, strict: bool, again: bool = False) -> None:
    """Warn once that `subject` falls back to torch, or raise if `strict` is set."""
    if strict:
        raise UnsupportedError(f"{subject} cannot be compiled, and strict is set: {reason}")
    if again or subject not in _reported:
        _reported.add(subject)
        warnings.warn(f"{subject} runs in torch: {reason}", FallbackWarning, stacklevel=1)
