"""An exported program: torch-dialect MLIR and the tensors that it takes and gives."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from iree.compiler import ir

from stridewise.errors import InvalidValueError
from stridewise.passes.artifact import Interface
from stridewise.passes.export.model import Model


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

    @property
    def mlir(self) -> str:
        return str(parse_module(self.bytecode))


def parse_module(source: str | bytes, origin: str = "the program") -> ir.Module:
    """Parse text or bytecode in a context of its own."""
    context = ir.Context()
    # A thread pool would only stand between Python passes and the interpreter lock.
    context.enable_multithreading(False)
    try:
        return ir.Module.parse(source, context)
    except ir.MLIRError as error:
        raise InvalidValueError(f"{origin} is not valid MLIR: {error}") from None


def to_bytecode(module: ir.Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def to_listing(op: ir.Operation) -> str:
    """Text for people, without the weights."""
    return str(op.get_asm(large_elements_limit=16, large_resource_limit=16, assume_verified=True))
