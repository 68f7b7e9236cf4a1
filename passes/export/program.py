"""An exported program: torch-dialect MLIR and the tensors that it takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stridewise.passes.artifact import Interface
from stridewise.passes.export.model import Model
from stridewise.passes.ir.modules import parse_module


@dataclass(frozen=True)
class Program:
    """Its function takes and returns every tensor in memory order."""

    name: str
    interface: Interface
    bytecode: bytes = field(repr=False)
    signature: Mapping[str, Any] | None = None
    # What to verify it against: the module that it came from, or what its bundle stored.
    model: Model | None = field(default=None, repr=False, compare=False)
    reference: bytes | None = field(default=None, repr=False)
    # MLIR that was read from a file may hold ops that tracing never gives. They get a warning.
    traced: bool = False

    @property
    def mlir(self) -> str:
        return str(parse_module(self.bytecode))
