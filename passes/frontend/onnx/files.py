"""Loads an `.onnx` file, checks it, and gives its graph in Python's types."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from stridewise.errors import InvalidValueError, StridewiseError, UnsupportedError
from stridewise.passes.frontend.onnx import (  # noqa: F401
    contrib,
    elementwise,
    layers,
    movement,
    pooling,
    quantized,
    recurrent,
    reductions,
    resizing,
    sampling,
    selecting,
    spectra,
)
from stridewise.passes.frontend.onnx.module import Graph, is_known
from stridewise.passes.frontend.onnx.table import OPERATORS, Node

_OLDEST_OPSET = 7
_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def load_model(path: Path) -> tuple[onnx.ModelProto, Graph]:
    """Return a file's model without its weights, and its graph with them."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:  # Protobuf fails with many kinds.
        raise InvalidValueError(f"{path} is damaged, or is not an ONNX model: {error}") from None
    if not (model.graph.output and model.opset_import):
        raise InvalidValueError(f"{path} is damaged, or is not an ONNX model: it has no outputs")
    try:
        # The weights leave first, since the rest is serialized to be inlined, and has a limit.
        weights = _take_weights(model.graph, path)
        model = _inlined(model)
        opsets = {_domain(each): each.version for each in model.opset_import}
        if opsets.get("", _OLDEST_OPSET) not in range(
            _OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1
        ):
            raise UnsupportedError(
                f"{path} is of opset {opsets['']}, and those from {_OLDEST_OPSET} to "
                f"{onnx.defs.onnx_opset_version()} are supported"
            )
        inputs = [each for each in model.graph.input if each.name not in weights]
        del model.graph.input[:]
        graph = _graph(model.graph, opsets, path, {each.name for each in inputs}, weights)
        model.graph.input.extend(each for each in inputs if each.name not in graph.constants)
    except StridewiseError:
        raise
    except Exception as error:  # So do ONNX's readers and its checker.
        raise InvalidValueError(f"{path} is damaged: {error}") from None
    return model, graph


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def _array(tensor: onnx.TensorProto, path: Path) -> Any:
    try:
        return numpy_helper.to_array(tensor, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        if not tensor.external_data:
            raise
        raise InvalidValueError(f"the external data of {path} cannot be read: {error}") from None


def _take_weights(graph: onnx.GraphProto, path: Path) -> dict[str, Any]:
    """Remove a graph's large initializers, and leave each as an input of its type."""
    arrays = {each.name: _array(each, path) for each in graph.initializer}
    weights = {name: array for name, array in arrays.items() if not is_known(array)}
    declared = {each.name for each in graph.input}
    for each in graph.initializer:
        if each.name in weights and each.name not in declared:
            graph.input.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    del graph.initializer[:]
    graph.initializer.extend(
        numpy_helper.from_array(a, n) for n, a in arrays.items() if n not in weights
    )
    return weights


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the model's functions, and the operators that ONNX defines in terms of others."""
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    for _ in range(3):
        others = {node.op_type for node in model.graph.node if not node.domain} - OPERATORS.keys()
        schemas: Iterator[Any] = (onnx.defs.get_schema(op) for op in others if onnx.defs.has(op))
        defined = [
            ("", s.name) for s in schemas if s.has_function or s.has_context_dependent_function
        ]
        if not defined:
            break
        # Where that fails, the nodes stay, and are refused by name.
        with suppress(
            RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError
        ):
            typed = onnx.shape_inference.infer_shapes(model)
            model = inliner.inline_selected_functions(typed, defined, inline_schema_functions=True)
    return model


def _graph(
    proto: onnx.GraphProto,
    opsets: Mapping[str, int],
    path: Path,
    outer: set[str],
    weights: Mapping[str, Any],
) -> Graph:
    constants = {**weights, **{each.name: _array(each, path) for each in proto.initializer}}
    nodes, defined = [], {"", *outer, *constants, *(each.name for each in proto.input)}
    for number, node in enumerate(proto.node):
        name, domain = node.name or f"{node.op_type}_{number}", _domain(node)
        if missing := set(node.input) - defined:
            raise ValueError(
                f"the node {name!r} reads {missing.pop()!r}, which nothing before it gives"
            )
        attributes = {each.name: _attribute(each, opsets, path, defined) for each in node.attribute}
        defined.update(node.output)
        if (domain, node.op_type) == ("", "Constant") and attributes.keys() <= {
            "value",
            *_CONSTANTS,
        }:
            ((kind, value),) = attributes.items()
            constants[node.output[0]] = np.asarray(value, _CONSTANTS.get(kind))
        else:
            op, ends = f"{domain}.{node.op_type}".lstrip("."), (list(node.input), list(node.output))
            nodes.append(Node(name, op, opsets[domain], *ends, attributes, node))
    if missing := {each.name for each in proto.output} - defined:
        raise ValueError(f"nothing gives the output {missing.pop()!r}")
    return Graph(nodes, constants, [each.name for each in proto.output])


def _attribute(
    proto: onnx.AttributeProto, opsets: Mapping[str, int], path: Path, outer: set[str]
) -> Any:
    def converted(value: Any) -> Any:
        if isinstance(value, onnx.GraphProto):
            return _graph(value, opsets, path, outer, {})
        if isinstance(value, list):
            return list(map(converted, value))
        if isinstance(value, onnx.TensorProto):
            return _array(value, path)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return converted(helper.get_attribute_value(proto))
