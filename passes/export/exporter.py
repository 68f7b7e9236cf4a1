"""Signatures and modules to programs."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stridewise.errors import CompileError, InvalidValueError, StridewiseError
from stridewise.passes.artifact import Interface
from stridewise.passes.export.boundary import check_pure, keep_tensors
from stridewise.passes.export.decompositions import decompositions
from stridewise.passes.export.importing import import_function
from stridewise.passes.export.model import Model
from stridewise.passes.export.program import Program
from stridewise.passes.export.strided import storage_decompositions
from stridewise.passes.ir.locations import label_nodes
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import empty


def export_signature(signature: Signature) -> Program:
    # Meta tensors, so that a problem too large for this machine still compiles.
    args = tuple(empty(spec, "meta") for spec in signature.arguments)
    exported = _trace(signature.module(), args, {})
    if signature.needs_decomposing:
        exported = _decomposed(exported)
    interface = Interface(signature.arguments, signature.results)
    return Program(signature.name, interface, _import(exported, interface), signature.to_json())


def export_module(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Program:
    """Freeze the module's weights, and read layouts from the strides of the examples."""
    if not isinstance(args, tuple | list):
        raise InvalidValueError(
            f"example arguments go in a tuple, such as (images,); got {type(args).__name__}"
        )
    exported = _decomposed(_trace(module, *_unshared((tuple(args), dict(kwargs)))))
    check_pure(exported)
    interface = keep_tensors(exported)
    bytecode = _import(exported, interface)
    return Program(
        type(module).__name__, interface, bytecode, model=Model(module, args, kwargs), traced=True
    )


def _unshared(example: Any) -> Any:
    """Tracing would take one tensor that is passed twice for one argument."""
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, example)


def _decomposed(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    with warnings.catch_warnings():
        # torch warns about its own use of a deprecated pytree class.
        warnings.simplefilter("ignore", FutureWarning)
        try:
            exported = exported.run_decompositions(decompositions() | storage_decompositions())
        except StridewiseError:
            raise
        except Exception as error:  # A decomposition refuses its operands with any kind of error.
            raise CompileError(f"torch cannot decompose the graph: {error}") from error
    return exported


def _trace(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(module, args, kwargs)
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        raise CompileError(f"torch.export cannot trace {type(module).__name__}: {error}") from error


def _import(exported: torch.export.ExportedProgram, interface: Interface) -> bytes:
    _alias_listed_weights(exported)
    label_nodes(exported.graph)
    # The importer looks only here for a buffer, even one that is not persistent.
    for name in exported.graph_signature.non_persistent_buffers:
        exported.state_dict[name] = exported.constants[name]
    return import_function(lambda importer: importer.import_frozen_program(exported), interface)


def _alias_listed_weights(exported: torch.export.ExportedProgram) -> None:
    """The importer freezes a weight only where it is an op's own operand, not one of a list."""
    graph, inputs = exported.graph, exported.graph_signature.user_inputs
    weights = {node for node in graph.find_nodes(op="placeholder") if node.name not in inputs}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        lists = [arg for arg in node.args if isinstance(arg, list | tuple)]
        for weight in [each for each in node.all_input_nodes if each in weights]:
            if any(weight in items for items in lists):
                with graph.inserting_before(node):
                    alias = graph.call_function(torch.ops.aten.alias.default, (weight,))
                alias.meta = node.meta | {"val": weight.meta["val"]}
                alias.meta.pop("tensor_meta", None)
                node.replace_input_with(weight, alias)
