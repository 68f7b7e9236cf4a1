"""Defines `Program`, which the frontend produces and the compiler takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from iree.compiler import ir

from stridewise.core.artifact import Glossary, Interface
from stridewise.core.weights import Weights
from stridewise.passes.frontend.model import Model
from stridewise.passes.ir.frozen import lift_literals, weights_as_literals
from stridewise.passes.ir.modules import parse_module, to_bytecode
from stridewise.passes.ir.torch_ir import erase_dead_ops


@dataclass(frozen=True)
class Program:
    """An exported program: torch-dialect MLIR, with its interface and its weights.

    Its function takes and returns every tensor in memory order.
    """

    name: str
    interface: Interface
    bytecode: bytes = field(repr=False)
    signature: Mapping[str, Any] | None = None
    # A program is verified against the module that it came from, or the results in its bundle.
    model: Model | None = field(default=None, repr=False, compare=False)
    reference: bytes | None = field(default=None, repr=False)
    # MLIR that was read from a file may hold ops that tracing never gives. They get a warning.
    traced: bool = False
    weights: Weights | None = field(default=None, repr=False)
    glossary: Glossary = field(default_factory=Glossary, repr=False)

    @classmethod
    def from_module(cls, name: str, interface: Interface, module: ir.Module, **more: Any) -> Self:
        """Return the program for an MLIR module, moving inline weights out of the IR."""
        with module.context:
            more["weights"] = more.get("weights") or lift_literals(module.operation)
        return cls(name, interface, to_bytecode(module), **more)

    @property
    def mlir(self) -> str:
        """The program as MLIR text, with its weights written inline."""
        module = parse_module(self.bytecode)
        if self.weights:
            with module.context:
                weights_as_literals(module.operation, self.weights)
                erase_dead_ops(module.operation)
        return str(module)
