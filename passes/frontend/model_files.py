"""Reads models from files: `file.py:factory`, `.pt2`, `.onnx` and torch-dialect `.mlir`."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from iree.compiler import ir

from stridewise.core.artifact import ENTRY_POINT, Interface
from stridewise.core.sizes import symbols_in
from stridewise.core.spec import TensorSpec, dense
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.files import check_readable
from stridewise.passes.frontend.examples import Example, program_example
from stridewise.passes.frontend.program import Program
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import checks_in, graph_of, parse_module
from stridewise.scripts import blaming, import_script


def read_model(path: Path, factory: str | None, **sizes: Any) -> Example | Program:
    """Read a model file, choosing the format by its suffix.

    `factory` names the function to call in a Python file. `sizes` are for an ONNX model's axes.
    """
    check_readable(path)
    if (suffix := path.suffix.lower()) == ".mlir":
        return _read_mlir(path)
    if suffix == ".pt2":
        return program_example(load_exported(path), path.stem)
    if suffix == ".onnx":
        return onnx_example(path, None, None, **sizes)
    if not factory:
        raise InvalidValueError(
            f"name the function that returns the module and its example arguments: {path}:build"
        )
    with blaming(path):
        function = getattr(import_script(path), factory, None)
        made = function() if callable(function) else None
    if not callable(function):
        raise InvalidValueError(f"{path} has no function {factory!r}")
    module, args, kwargs = _example(made, f"{path}:{factory}")
    return Example(type(module).__name__, module, args, kwargs)


def _example(made: Any, origin: str) -> tuple[torch.nn.Module, Sequence[Any], Mapping[str, Any]]:
    match made:
        case (torch.nn.Module() as module, torch.Tensor() as tensor):
            return module, (tensor,), {}
        case (torch.nn.Module() as module, tuple() | list() as args):
            return module, args, {}
        case (torch.nn.Module() as module, Mapping() as kwargs):
            return module, (), kwargs
        case (torch.nn.Module() as module, tuple() | list() as args, Mapping() as kwargs):
            return module, args, kwargs
    raise InvalidValueError(
        f"{origin} must return (module, args) or (module, args, kwargs), not {type(made).__name__}"
    )


def onnx_example(path: Path, args: Sequence[Any] | None, kwargs: Any, **sizes: Any) -> Example:
    """Read an ONNX model as a torch module, or say which optional package is missing."""
    check_readable(path)
    try:
        from stridewise.passes.frontend.onnx.reading import read_onnx
    except ImportError as error:
        raise UnsupportedError(
            f"{path} needs the package {error.name}: pip install 'stridewise[onnx]'"
        ) from None
    return read_onnx(path, args, kwargs, **sizes)


def load_exported(path: Path) -> torch.export.ExportedProgram:
    """Load a `.pt2` file, raising `InvalidValueError` if it is damaged."""
    check_readable(path)
    problem = f"{path} is damaged, or was not written by torch.export.save"
    if not zipfile.is_zipfile(path):
        raise InvalidValueError(problem)
    try:
        return torch.export.load(path)
    except Exception as error:  # torch's readers fail with any kind of error.
        raise InvalidValueError(f"{problem}: {error}") from error


def _read_mlir(path: Path) -> Program:
    module = parse_module(path.read_bytes(), str(path))
    if not (function := graph_of(module.operation)):
        functions = [f for f in torch_ir.functions(module.operation) if len(f.regions[0].blocks)]
        if len(functions) != 1:
            raise InvalidValueError(
                f"{path} must hold one module, with one func.func or with one named @{ENTRY_POINT}"
            )
        (function,) = functions
        function.attributes["sym_name"] = ir.StringAttr.get(ENTRY_POINT, module.context)
    results = list(torch_ir.terminator_of(function).operands)
    interface = Interface(
        _specs(path, "input", list(torch_ir.body_of(function).arguments)),
        _specs(path, "output", results[:-1] if checks_in(module.operation) else results),
    )
    if not interface.outputs:
        raise InvalidValueError(f"the function in {path} returns no tensor")
    interface = replace(interface, symbols=tuple(symbols_in(interface)))
    return Program.from_module(path.stem, interface, module)


def _specs(path: Path, role: str, values: Sequence[ir.Value]) -> tuple[TensorSpec, ...]:
    specs = []
    for number, value in enumerate(values):
        if not torch_ir.is_tensor(value):
            raise InvalidValueError(
                f"{path}: {role} {number} is {value.type}, not a !torch.vtensor of static shape"
            )
        specs.append(dense(f"{role}{number}", torch_ir.shape_of(value), torch_ir.dtype_of(value)))
    return tuple(specs)
