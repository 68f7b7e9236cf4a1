"""Frozen tensors go between literals in the IR and weights beside it."""

import re
from collections.abc import Callable

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import to_attribute
from stridewise.passes.signatures.spec import dense
from stridewise.passes.weights import SCOPE, Weights

_RESOURCE = re.compile(r'dense_resource<"?([^>"]+)"?>')
# The first word of a resource is its alignment.
_BLOB = re.compile(r'^\s*"?([^\s"]+)"?: "0x\w{8}(\w*)"', re.MULTILINE)


def weight(key: str, kind: torch_ir.TensorType) -> ir.Value:
    return torch_ir.emit("operator", kind, key, name=to_attribute(torch_ir.WEIGHT))


def lift_literals(module: ir.Operation) -> Weights | None:
    """Those that hold their data as resources become weights."""
    literals = [
        (op, found[1])
        for op in torch_ir.find(module, torch_ir.LITERAL)
        if torch_ir.is_tensor(op.result) and 0 not in torch_ir.shape_of(op.result)
        if (found := _RESOURCE.match(str(op.attributes["value"])))
    ]
    if not literals:
        return None
    blobs = dict(_BLOB.findall(module.get_asm().rpartition("dialect_resources")[2]))
    keys = {name: f"weight{n}" for n, name in enumerate(dict.fromkeys(n for _, n in literals))}
    data = {}
    for op, name in literals:
        kind = torch_ir.type_of(op.result)
        if len(blobs.get(name, "")) == 2 * dense(name, *kind).nbytes:
            data[keys[name]] = bytes.fromhex(blobs[name])
            with torch_ir.before(op):
                torch_ir.replace(op, weight(keys[name], kind))
    return Weights.of(data) if data else None


def weights_as_literals(module: ir.Operation, weights: Weights) -> None:
    memory = memoryview(weights.mapped())

    def literal(key: str, kind: torch_ir.TensorType) -> ir.Value:
        """A resource cannot hold bools."""
        stored = kind._replace(dtype="uint8") if kind.dtype == "bool" else kind
        element = ir.Type.parse(torch_ir.ELEMENT_TYPES[stored.dtype])
        data = ir.DenseResourceElementsAttr.get_from_buffer(
            memory[weights.places[key]], key, ir.RankedTensorType.get(list(kind.shape), element), 64
        )
        return torch_ir.convert(torch_ir.emit(torch_ir.LITERAL, stored, value=data), kind.dtype)

    _replace_weights(module, literal)


def weights_as_parameters(module: ir.Operation) -> None:
    """For IREE's own pipeline."""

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
