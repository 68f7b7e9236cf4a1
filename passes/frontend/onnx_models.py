"""Reads an ONNX model as a torch module, through IREE's importer and its lowering to ATen ops."""

import re
import subprocess
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from iree.compiler.tools.binaries import find_tool
from onnx import helper, inliner, numpy_helper
from onnx.reference import ReferenceEvaluator

from stridewise.core.dtypes import DTYPES, DType
from stridewise.core.spec import dense
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.machine import require_memory
from stridewise.passes.frontend.examples import Example
from stridewise.passes.frontend.onnx_interpreter import interpreted
from stridewise.passes.ir.modules import parse_module, to_bytecode
from stridewise.passes.signatures.tensors import as_array, as_tensor, random_tensors

# Larger initializers stay out of the IR. Smaller ones may be shapes, which the lowering needs.
_LARGEST_CONSTANT = 64
# IREE lowers few ops of older opsets.
_OLDEST_OPSET = 13
# The tolerance against ONNX Runtime, by item size. It allows for another order of accumulation,
# whereas a misread attribute gives a far larger error.
_AGREEMENT = {2: 5e-2, 4: 1e-3, 8: 1e-3}
_SCOPES = "pkg.torch.onnx.name_scopes"
_LOWERING = "builtin.module(func.func(convert-torch-onnx-to-torch),inline)"


def read_onnx(path: Path, args: Sequence[Any] | None, batch: int | None) -> Example:
    """Return an ONNX model as a torch module with example arguments.

    The module is checked against ONNX Runtime, since the lowering misreads a few attributes.
    """
    model = _loaded(path)
    weights = _take_weights(model)
    known = {each.name for each in model.graph.initializer} | weights.keys()
    inputs = [each for each in model.graph.input if each.name not in known]
    examples = _examples(path, inputs, args, batch)
    given = {each.name: tensor for each, tensor in zip(inputs, examples)}
    del model.graph.value_info[:], model.graph.input[:]
    model.graph.input.extend(_described(*each) for each in (given | weights).items())
    feeds = {name: as_array(t.detach().cpu().contiguous()) for name, t in (given | weights).items()}
    model, expected = _with_shapes(path, model, feeds)
    module = interpreted(_lowered(path, model), given, weights)
    with torch.no_grad():
        results = module(*examples)
    results = results if isinstance(results, tuple) else (results,)
    for output, ours, theirs in zip(model.graph.output, results, expected):
        if not _agree(ours, as_tensor(np.asarray(theirs))):
            raise UnsupportedError(
                f"IREE's importer misreads {path}: its {output.name!r} differs from ONNX's own "
                "result. Compile the torch module instead, if there is one."
            )
    return Example(path.stem, module, examples)


def _loaded(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # Protobuf, and data in other files, fail with many kinds.
        raise InvalidValueError(f"{path} is damaged, or is not an ONNX model: {error}") from None
    if not (model.graph.output and model.opset_import):
        raise InvalidValueError(f"{path} is damaged, or is not an ONNX model: it has no outputs")
    if model.functions:
        model = inliner.inline_local_functions(model)
    for node in model.graph.node:
        if any(each.HasField("g") for each in node.attribute):
            raise UnsupportedError(
                f"{path} has control flow ({node.op_type}), which is not compiled"
            )
    if any(each.domain == "" and each.version < _OLDEST_OPSET for each in model.opset_import):
        with suppress(Exception):
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return model


def _take_weights(model: onnx.ModelProto) -> dict[str, torch.Tensor]:
    """Remove the large initializers from the model, and return them as tensors."""
    small, weights = [], {}
    for each in model.graph.initializer:
        if (array := numpy_helper.to_array(each)).size > _LARGEST_CONSTANT:
            weights[each.name] = as_tensor(array)
        else:
            small.append(numpy_helper.from_array(array, each.name))
    del model.graph.initializer[:]
    model.graph.initializer.extend(small)
    return weights


def _examples(
    path: Path, inputs: Sequence[onnx.ValueInfoProto], args: Sequence[Any] | None, batch: int | None
) -> Sequence[torch.Tensor]:
    """Return `args` after checking them against the model's inputs, or random tensors for None."""
    declared = [(each.name, *_declared(path, each)) for each in inputs]
    if args is None:
        if batch is None and any(shape and isinstance(shape[0], str) for _, shape, _ in declared):
            warnings.warn(
                f"{path} leaves its batch open, so it is 1; --batch or examples set it",
                stacklevel=1,
            )
        specs = [dense(n, _static(path, n, shape, batch), t) for n, shape, t in declared]
        return random_tensors(specs, seed=0)
    wanted = ", ".join(f"{name} ({kind} {shape})" for name, shape, kind in declared)
    listed = args if isinstance(args, tuple | list) else []
    given = [as_tensor(a) if isinstance(a, np.ndarray) else a for a in listed]
    if len(given) != len(declared) or not all(map(_fits, given, declared)):
        raise InvalidValueError(f"the examples for {path} must be a tuple of the tensors {wanted}")
    return given


def _declared(path: Path, value: onnx.ValueInfoProto) -> tuple[list[int | str], DType]:
    """Return an input's shape and dtype. A dynamic size appears as its name."""
    kind, dtype = value.type.tensor_type, DType("no tensor")
    with suppress(KeyError):
        dtype = DType(helper.tensor_dtype_to_np_dtype(kind.elem_type).name)
    if dtype not in DTYPES:
        raise UnsupportedError(
            f"{path}: the input {value.name!r} is {dtype}, which is not supported"
        )
    return [n.dim_value if n.dim_value > 0 else n.dim_param or "?" for n in kind.shape.dim], dtype


def _static(path: Path, name: str, shape: Sequence[int | str], batch: int | None) -> list[int]:
    """Return an input's shape with a dynamic batch filled in. No other size may be dynamic."""
    if open_sizes := [n for n in shape[1:] if isinstance(n, str)]:
        raise InvalidValueError(
            f"{path} leaves the size {open_sizes[0]!r} of {name!r} open: give examples, as in "
            "sw.compile(path, (x,))"
        )
    if batch and shape and shape[0] != batch and isinstance(shape[0], int):
        raise InvalidValueError(f"{path} fixes the batch of {name!r} at {shape[0]}")
    return [n if isinstance(n, int) else batch or 1 for n in shape]


def _fits(tensor: Any, declared: tuple[str, list[int | str], str]) -> bool:
    _, shape, dtype = declared
    if not isinstance(tensor, torch.Tensor) or str(tensor.dtype) != f"torch.{dtype}":
        return False
    sizes = (isinstance(n, str) or n == size for n, size in zip(shape, tensor.shape))
    return not shape or (len(shape) == tensor.dim() and all(sizes))


def _described(name: str, value: Any) -> onnx.ValueInfoProto:
    array = as_array(value.new_empty(0, device="cpu")) if isinstance(value, torch.Tensor) else value
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element_type, value.shape)


def _with_shapes(
    path: Path, model: onnx.ModelProto, feeds: Mapping[str, Any]
) -> tuple[onnx.ModelProto, Sequence[Any]]:
    """Return the model with a static shape on every tensor, and its results for `feeds`.

    Shapes that ONNX cannot infer are taken from a run.
    """
    require_memory(sum(array.nbytes for array in feeds.values()), "the model")
    outputs = [each.name for each in model.graph.output]
    del model.graph.output[:]
    with suppress(Exception):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    known = {each.name: each for each in model.graph.value_info if _is_static(each)}
    made = [name for node in model.graph.node for name in node.output if name]
    wanted = list(dict.fromkeys([*outputs, *(name for name in made if name not in known)]))
    del model.graph.value_info[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    found = dict(zip(wanted, _run(path, model, feeds)))
    for name, value in found.items():
        if not isinstance(value, np.ndarray | np.generic):
            raise UnsupportedError(f"{path}: {name!r} is not a tensor, which is not supported")
        known[name] = _described(name, value)
    del model.graph.output[:]
    model.graph.output.extend(known[name] for name in outputs)
    model.graph.value_info.extend(known.values())
    return model, [found[name] for name in outputs]


def _is_static(value: onnx.ValueInfoProto) -> bool:
    kind = value.type.tensor_type
    return kind.HasField("shape") and all(n.HasField("dim_value") for n in kind.shape.dim)


def _run(path: Path, model: onnx.ModelProto, feeds: Mapping[str, Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(None, feeds)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        # ONNX's own evaluator is slow, but has the newest ops and every type.
        with suppress(Exception):
            return ReferenceEvaluator(model).run(None, dict(feeds))
        raise UnsupportedError(f"ONNX Runtime cannot run {path}: {error}") from None


def _lowered(path: Path, model: onnx.ModelProto) -> ir.Module:
    """Import the model and lower it to ATen ops.

    The lowering runs in a child process, since it crashes on some attributes.
    """
    model.graph.name = "main"
    for number, node in enumerate(model.graph.node):
        node.name = _path_of(node) or f"{node.op_type}_{number}"
    try:
        info = onnx_importer.ModelInfo(model)
        module = info.create_module(ir.Context())
        onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    except Exception as error:  # The importer raises any kind of error, even assertions.
        raise UnsupportedError(f"IREE cannot import {path}: {error}") from None
    command = [find_tool("iree-opt"), f"--pass-pipeline={_LOWERING}", "--emit-bytecode", "-"]
    done = subprocess.run(command, input=to_bytecode(module), capture_output=True)
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        op = re.search(r'"onnx\.(\w+)"', log)
        what = f"{op[1]} with these attributes" if op else "one of its ops"
        raise UnsupportedError(f"{path} cannot be compiled: IREE's importer does not take {what}")
    return parse_module(done.stdout, str(path))


def _path_of(node: onnx.NodeProto) -> str:
    """Return the path of the torch module that a node came from, or else the node's name.

    torch's older exporter puts the module in a node's name, and its newer one in the metadata.
    """
    scopes = next((each.value for each in node.metadata_props if each.key == _SCOPES), "")
    module_and_op = filter(None, re.findall(r"'([^']*)'", scopes)[-2:])
    return "/".join(module_and_op).replace(".", "/") or str(node.name)


def _agree(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not ours.is_floating_point():
        return torch.equal(ours.cpu(), theirs)
    bound, wide = _AGREEMENT[ours.itemsize], theirs.double()
    typical = float(wide.nan_to_num(0, 0, 0).square().mean().sqrt()) if wide.numel() else 0
    return torch.allclose(ours.cpu().double(), wide, bound, bound * typical, equal_nan=True)
