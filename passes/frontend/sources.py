"""Converts any source that the Python API accepts into a program."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from stridewise.errors import InvalidValueError
from stridewise.passes.frontend.examples import (
    Example,
    function_example,
    own_ranges,
    program_example,
)
from stridewise.passes.frontend.exporter import export_module, export_signature
from stridewise.passes.frontend.model_files import load_exported, onnx_example, read_model
from stridewise.passes.frontend.program import Program
from stridewise.passes.signatures.signature import Signature


def program_of(
    source: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, shapes: Any
) -> Program:
    """Return the program for a signature, module, function, exported program or model file."""
    has_examples, name = args is not None or kwargs is not None, "ExportedProgram"
    if isinstance(source, str | os.PathLike):
        name, source = Path(source).stem, _read(Path(source), args, kwargs, shapes)
    if isinstance(source, Example):
        return source.export()
    if isinstance(source, Signature | Program):
        if has_examples or shapes is not None:
            raise InvalidValueError(
                f"{source.name} fixes its own shapes, and takes no example arguments or "
                "dynamic_shapes"
            )
        return export_signature(source) if isinstance(source, Signature) else source
    if isinstance(source, ExportedProgram):
        if has_examples:
            return Example(name, source.module(), args or (), kwargs or {}, shapes).export()
        example = program_example(source, name)
        shapes = own_ranges(source, example) if shapes is None else shapes
        return replace(example, dynamic_shapes=shapes).export()
    if not callable(source) or isinstance(source, type):
        raise InvalidValueError(
            "expected a signature, a torch.nn.Module, a function, an exported program or a "
            f"model's path, got {type(source).__name__}"
        )
    if not has_examples:
        raise InvalidValueError("a module or function needs example arguments, such as (images,)")
    given = () if args is None else args
    if isinstance(source, torch.nn.Module):
        return export_module(source, given, kwargs or {}, shapes)
    return function_example(source, given, kwargs=kwargs or {}, dynamic_shapes=shapes).export()


def _read(path: Path, args: Sequence[Any] | None, kwargs: Any, shapes: Any) -> object:
    match path.suffix.lower():
        case ".pt2":
            return load_exported(path)
        case ".mlir":
            return read_model(path, None)
        case ".onnx" if shapes not in (None, False):
            raise InvalidValueError(
                "an ONNX file names its own dynamic axes: dynamic_shapes may only be False"
            )
        case ".onnx":
            return onnx_example(path, args, kwargs, is_static=shapes is False)
    hint = ": stridewise.load opens a bundle" * (path.suffix.lower() == ".swb")
    raise InvalidValueError(f"{path} is not a .pt2, .mlir or .onnx file{hint}")
