"""ONNX's own node tests. Each is compiled on zeros, and then called on the test's data."""

import re
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import stridewise as sw
from stridewise.core.dtypes import DTYPES
from stridewise.passes.frontend.onnx.files import load_model
from stridewise.passes.frontend.onnx.reading import read_onnx
from stridewise.passes.frontend.onnx.refusals import deciding_inputs
from stridewise.passes.frontend.watching import refusing
from stridewise.passes.signatures.tensors import as_array

# Training, loops, sequences and strings.
LEFT_OUT = re.compile(
    "Adagrad|Adam|Momentum|Gradient|Loop|Scan|Sequence(?!$)|ToSequence|FromSequence|Optional|String|Regex|TfIdf"
)


# These inputs may be data, but zeros would be no example of them.
SIZES, NONE = {"Range": slice(2, 3)}, slice(0)
RANDOM = re.compile("Random|Bernoulli")


@cache
def cases() -> dict[str, Any]:
    """Returns the tests of ONNX's own domain on tensors of the types that we have."""
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    return {
        case.name: (
            case.model.SerializeToString(),
            *map(arrays, case.data_sets[0]),
            case.rtol,
            case.atol,
        )
        for case in filter(is_in_scope, found)
    }


def is_in_scope(case: Any) -> bool:
    nodes = case.model.graph.node
    if "training" in case.name or any(
        node.domain or LEFT_OUT.search(node.op_type) for node in nodes
    ):
        return False
    values = [each for side in case.data_sets[0] for each in arrays(side)]
    return all(isinstance(each, np.ndarray) and each.dtype.name in DTYPES for each in values)


def arrays(values: Any) -> list[Any]:
    convert = {onnx.TensorProto: numpy_helper.to_array}
    values = (convert.get(type(each), lambda same: same)(each) for each in values)
    return [np.asarray(each) if isinstance(each, np.generic) else each for each in values]


def deciding(path: Path) -> set[str]:
    """Returns the values from which a shape is computed, other than through `Shape`."""
    found: set[str] = set()
    for graph in reversed(list(load_model(path)[1].all_graphs())):
        for node in reversed(graph.nodes):
            if not found.isdisjoint(node.outputs) and node.op not in ("Shape", "Size"):
                found.update(node.inputs[: 1 if node.op == "CastLike" else None])
            try:
                found.update(deciding_inputs(node).values(), node.inputs[SIZES.get(node.op, NONE)])
            except TypeError:
                continue
    return found


def outcome(eager: bool, test: tuple[bytes, list[Any], list[Any], float, float]) -> str:
    """An outcome that starts with "wrong" or "crashed" is a fault."""
    serialized, inputs, expected, rtol, atol = test
    model = onnx.load_from_string(serialized)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        try:
            given, constants = (
                dict(zip((each.name for each in model.graph.input), inputs)),
                deciding(path),
            )
            for name in constants & given.keys():
                model.graph.initializer.append(numpy_helper.from_array(given.pop(name), name))
            onnx.save(model, path)
            found = (in_eager if eager else compiled)(path, list(given.values()))
        except (sw.UnsupportedError, sw.CompileError) as error:
            return f"refused: {' '.join(str(error).replace(str(path), '').split())[:200]}"
        except Exception as error:
            return f"crashed: {error!r:.200}"
    if fault := difference(model, found, expected, rtol, atol):
        with suppress(Exception):
            reference = ReferenceEvaluator(model).run(None, given)
            if difference(model, tuple(reference), expected, rtol, atol):
                return "void: ONNX's own reference fails it too"
        with suppress(Exception):
            wide = {
                name: x.astype(float) if x.dtype == np.float32 else x for name, x in given.items()
            }
            exact = ReferenceEvaluator(model).run(None, wide)
            exact = [each.astype(like.dtype) for each, like in zip(exact, expected)]
            if not difference(model, found, exact, rtol, atol):
                return "void: ONNX's own reference gives what we do, in float64"
        with suppress(Exception):
            theirs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
            if not difference(model, found, theirs, rtol, atol):
                return "void: ONNX Runtime gives what we do"
    return fault or "passed"


def difference(model: Any, found: Any, expected: list[Any], rtol: float, atol: float) -> str | None:
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
        ours = as_array(ours) if isinstance(ours, torch.Tensor) else np.asarray(ours)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"wrong: {ours.dtype} {ours.shape} for {theirs.dtype} {theirs.shape}"
        if any(RANDOM.match(node.op_type) for node in model.graph.node):
            continue
        # These are the tolerances of ONNX's own runner.
        if ours.dtype.name.startswith(("bfloat16", "float8")):
            rtol = max(rtol, 2**-6 * (ours.itemsize == 2))
            ours, theirs = ours.astype(float), theirs.astype(float)
        if not np.allclose(ours, theirs, rtol, atol, equal_nan=True):
            return f"wrong: by {np.nanmax(abs(ours.astype(float) - theirs)):.1e}"
    return None


def compiled(path: Path, inputs: list[Any]) -> Any:
    return sw.compile(path, list(map(np.zeros_like, inputs)))(*inputs)


def in_eager(path: Path, inputs: list[Any]) -> Any:
    """Checks the table of operators alone, which takes seconds."""
    example = read_onnx(path, inputs, None)
    with refusing():
        return example.module(*example.args)
