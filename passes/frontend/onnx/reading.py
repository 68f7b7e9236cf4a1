"""Pairs an ONNX model with example inputs, and keeps the file's names and its open axes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch

from stridewise.core.nesting import SEED_WORDS
from stridewise.core.spec import dense
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.machine import require_memory
from stridewise.passes.frontend.examples import Example, Names
from stridewise.passes.frontend.onnx.element_types import dtype_of
from stridewise.passes.frontend.onnx.files import load_model
from stridewise.passes.frontend.onnx.module import OnnxModule, TiedAxes
from stridewise.passes.frontend.onnx.refusals import refusals
from stridewise.passes.signatures.tensors import as_tensor, dtype_name, random_tensors

# The sizes that an open axis gets without examples: in an image, and in any other tensor.
_IMAGE_SIDE, _LENGTH = 64, 16


class _Declared(NamedTuple):
    """An input as the file declares it. An open axis is its name, which may be empty."""

    name: str
    shape: list[int | str] | None
    dtype: torch.dtype

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else self.shape
        return f"{self.name} ({dtype_name(self.dtype)} {shape})"

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        sizes = (isinstance(own, str) or own == size for own, size in zip(self.shape, shape))
        return len(shape) == len(self.shape) and all(sizes)


def read_onnx(
    path: Path,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    batch: int | None = None,
    is_static: bool = False,
) -> Example:
    """Return a model as a module with examples. Its open axes are dynamic, unless `is_static`.

    Without examples, random ones are made, of the given `shapes` and `batch`, or else small ones.
    """
    model, graph = load_model(path)
    if refused := list(refusals(graph)):
        lines = (f"\n  {node}: {reason}" for node, reason in refused)
        raise UnsupportedError(f"{path} has nodes that cannot be compiled:{''.join(lines)}")
    inputs = [_declared(path, each) for each in model.graph.input]
    if args is None and kwargs is None:
        examples = _made_up(path, inputs, shapes or {}, batch)
    else:
        examples = _checked(path, inputs, args or (), kwargs or {})
    axes: list[dict[int, str]] = [{} for _ in inputs]
    tied: defaultdict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
    for number, (declared, tensor) in enumerate(zip(inputs, examples)):
        for axis, name in enumerate(
            [""] * tensor.dim() if declared.shape is None else declared.shape
        ):
            if isinstance(name, str) and not is_static:
                axes[number][axis] = name or f"{declared.name}_axis{axis}"
                tied[axes[number][axis], tensor.shape[axis]].append((number, axis))
    names, seed = [each.name for each in inputs], "seed"
    if graph.is_random:
        while seed in names:
            seed += "_"
        names, axes = [*names, seed], [*axes, {}]
        examples.append(torch.zeros(SEED_WORDS, dtype=torch.int32))
    joined = {
        axes[names.index(name)].get(node.attributes["axis"] % examples[names.index(name)].dim())
        for node in graph.nodes
        if node.op == "Concat"
        for name in node.inputs
        if name in names
    }
    joined |= {name for name, size in tied if not size}
    groups = [TiedAxes(own, int(name not in joined)) for (name, _), own in tied.items()]
    module = OnnxModule(graph, names[: len(inputs)], groups)
    described = Names(names, graph.outputs, axes, joined, graph.is_random)
    return Example(path.stem, module, examples, names=described)


def _declared(path: Path, value: onnx.ValueInfoProto) -> _Declared:
    kind = value.type.tensor_type
    try:
        dtype = dtype_of(kind.elem_type)
    except UnsupportedError as error:
        reason = error if value.type.HasField("tensor_type") else "it is no tensor"
        raise UnsupportedError(
            f"{path}: the input {value.name!r} cannot be taken: {reason}"
        ) from None
    is_fixed = (n.HasField("dim_value") and n.dim_value >= 0 for n in kind.shape.dim)
    shape = [n.dim_value if fixed else n.dim_param for n, fixed in zip(kind.shape.dim, is_fixed)]
    return _Declared(value.name, shape if kind.HasField("shape") else None, dtype)


def _checked(
    path: Path, inputs: Sequence[_Declared], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """Return the examples in the file's order, having checked them against its inputs."""
    names = [each.name for each in inputs]
    given = [*args, *map(kwargs.get, names[len(args) :])] if isinstance(args, tuple | list) else []
    tensors: list[Any] = [
        as_tensor(np.asarray(each)) if isinstance(each, np.ndarray | np.generic) else each
        for each in given
    ]
    are_right = (
        isinstance(tensor, torch.Tensor) and tensor.dtype == each.dtype and each.takes(tensor.shape)
        for tensor, each in zip(tensors, inputs)
    )
    if len(args) + len(kwargs) != len(inputs) or len(given) != len(inputs) or not all(are_right):
        raise InvalidValueError(
            f"the examples for {path} must be the tensors {', '.join(map(str, inputs))}, "
            "in a tuple or by name"
        )
    return tensors


def _made_up(
    path: Path, inputs: Sequence[_Declared], shapes: Mapping[str, Sequence[int]], batch: int | None
) -> list[torch.Tensor]:
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        declared = next((each for each in inputs if each.name == name), None)
        if not (declared and declared.takes(shape)):
            wanted = ", ".join(map(str, inputs))
            raise InvalidValueError(
                f"{path} takes no {name!r} of shape {list(shape)}, but {wanted}"
            )
        sizes |= {
            own: n for own, n in zip(declared.shape or (), shape) if own and isinstance(own, str)
        }

    def shape_of(each: _Declared) -> Sequence[int]:
        if each.name in shapes:
            return shapes[each.name]
        if each.shape is None:
            raise InvalidValueError(
                f"{path} gives {each.name!r} no shape: pass an example, or --shape"
            )
        if (
            batch
            and each.shape
            and isinstance(each.shape[0], int)
            and each.shape[0] != batch
            and each is inputs[0]
        ):
            raise InvalidValueError(f"{path} fixes the batch of {each.name!r} at {each.shape[0]}")
        usual = [batch or 1, *[_IMAGE_SIDE if len(each.shape) > 3 else _LENGTH] * len(each.shape)]
        pairs = zip(each.shape, usual)
        return [
            n if isinstance(n, int) else sizes.setdefault(n, own) if n else own for n, own in pairs
        ]

    specs = [dense(each.name, shape_of(each), dtype_name(each.dtype)) for each in inputs]
    require_memory(sum(spec.nbytes for spec in specs), "the examples")
    # Integers are mostly tokens, masks or lengths, and vectors are settings. 1 will do for all.
    made = random_tensors(specs, seed=0)
    return [t if t.is_floating_point() and t.dim() > 1 else torch.ones_like(t) for t in made]
