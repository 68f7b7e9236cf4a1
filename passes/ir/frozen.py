"""Converts frozen tensors between literals in the IR and weights in an archive beside it."""

import functools
import re
from collections.abc import Callable

from iree.compiler import ir

from stridewise.core.dtypes import BOOL, U8
from stridewise.core.spec import dense
from stridewise.core.weights import SCOPE, Weights
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import to_attribute

_RESOURCE = re.compile(r'dense_resource<"?([^>"]+)"?>')
# MLIR prints a literal of more than a hundred elements like this.
_INLINE, _LEAST_INLINE_BYTES = re.compile(r'dense<"0x(\w+)">'), 1024
# The first word of a resource is its alignment.
_BLOB = re.compile(r'^\s*"?([^\s"]+)"?: "0x\w{8}(\w*)"', re.MULTILINE)


def weight(key: str, kind: torch_ir.TensorType) -> ir.Value:
    """Emit an op that stands for the weight with this key in the archive."""
    return torch_ir.emit("operator", kind, key, name=to_attribute(torch_ir.WEIGHT))


def lift_literals(module: ir.Operation) -> Weights | None:
    """Move resources and other large literals into an archive. Return it, or None if empty."""
    data: dict[str, bytes] = {}
    keys: dict[object, str] = {}
    blobs = functools.cache(
        lambda: dict(_BLOB.findall(module.get_asm().rpartition("dialect_resources")[2]))
    )
    for op in torch_ir.find(module, torch_ir.LITERAL):
        if not torch_ir.is_tensor(op.result) or 0 in (kind := torch_ir.type_of(op.result)).shape:
            continue
        value, nbytes = op.attributes["value"], dense("", *kind).nbytes
        found = _RESOURCE.match(text := str(value))
        inline = _INLINE.match(text) if nbytes >= _LEAST_INLINE_BYTES else None
        digits = blobs().get(found[1], "") if found else inline[1] if inline else ""
        if len(digits) == 2 * nbytes:
            key = keys.setdefault(value, f"weight{len(keys)}")
            data[key] = bytes.fromhex(digits)
            with torch_ir.before(op):
                torch_ir.replace(op, weight(key, kind))
    return Weights.of(data) if data else None


def weights_as_literals(module: ir.Operation, weights: Weights) -> None:
    """Replace each weight op with a literal that holds the weight's data."""
    memory = memoryview(weights.mapped())

    def literal(key: str, kind: torch_ir.TensorType) -> ir.Value:
        """Emit one weight as a resource. Bools go in as bytes, as a resource cannot hold them."""
        stored = kind._replace(dtype=U8) if kind.dtype == BOOL else kind
        element = ir.Type.parse(torch_ir.ELEMENT_TYPES[stored.dtype])
        builtin = ir.RankedTensorType.get(list(kind.shape), element)
        buffer = memory[weights.places[key]]
        data = ir.DenseResourceElementsAttr.get_from_buffer(buffer, key, builtin, 8)
        return torch_ir.convert(torch_ir.emit(torch_ir.LITERAL, stored, value=data), kind.dtype)

    _replace_weights(module, literal)


def weights_as_parameters(module: ir.Operation) -> None:
    """Replace each weight op with a named parameter, which IREE's own pipeline can load."""

    def parameter(key: str, kind: torch_ir.TensorType) -> ir.Value:
        builtin = torch_ir.builtin_type(*kind)
        named = ir.Attribute.parse(f'#flow.parameter.named<"{SCOPE}"::"{key}"> : {builtin}')
        (value,) = torch_ir.create("flow.tensor.constant", [builtin], [], {"value": named})
        return torch_ir.from_builtin(value, kind)

    _replace_weights(module, parameter)


def _replace_weights(
    module: ir.Operation, make: Callable[[str, torch_ir.TensorType], ir.Value]
) -> None:
    for op in torch_ir.find(module, torch_ir.WEIGHT):
        with torch_ir.before(op):
            key = torch_ir.constant_of(op.operands[0])
            torch_ir.replace(op, make(key, torch_ir.type_of(op.result)))
