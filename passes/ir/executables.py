"""Reads a module in which IREE has translated each kernel but not yet serialized it."""

from dataclasses import dataclass

from iree.compiler import ir

from stridewise.core.artifact import ENTRY_POINT
from stridewise.passes.ir.modules import children

# The bits of a binding's access.
READS, WRITES = 1, 2

_LOCAL_MEMORY, _THREADS = "workgroup_local_memory", "workgroup_size"


@dataclass(frozen=True)
class Export:
    """A kernel: its declaration, and the module that holds its code."""

    declaration: ir.Operation
    code: ir.Operation

    @property
    def name(self) -> str:
        """The kernel's symbol name."""
        return str(self.declaration.attributes["sym_name"].value)

    @property
    def executable(self) -> str:
        """The name of the `hal.executable` that holds the kernel."""
        return str(self.declaration.parent.parent.attributes["sym_name"].value)

    @property
    def local_memory_bytes(self) -> int:
        """The workgroup-local memory that the kernel asks the runtime for, in bytes."""
        attributes = self.declaration.attributes
        return int(attributes[_LOCAL_MEMORY].value) if _LOCAL_MEMORY in attributes else 0

    @property
    def workgroup_size(self) -> tuple[int, ...]:
        """The threads along each axis of a workgroup, or nothing if none are declared."""
        attributes = self.declaration.attributes
        return tuple(n.value for n in attributes[_THREADS]) if _THREADS in attributes else ()

    def clear_local_memory(self) -> None:
        """Remove the kernel's request for workgroup-local memory from the runtime."""
        if self.local_memory_bytes:
            del self.declaration.attributes[_LOCAL_MEMORY]


def constant_of(value: ir.Value) -> int | None:
    """Return the integer that an `arith.constant` defines, or None for any other value."""
    known = getattr(value.owner, "name", None) == "arith.constant"
    return int(value.owner.attributes["value"].value) if known else None


def exports_of(module: ir.Module) -> list[Export]:
    """Return every kernel that the module's executables export."""
    return [
        Export(declaration, next(children(variant, "builtin.module")))
        for executable in children(module.operation, "hal.executable")
        for variant in children(executable, "hal.executable.variant")
        for declaration in children(variant, "hal.executable.export")
    ]


def entry_of(module: ir.Module) -> ir.Operation:
    """Return the module's entry function."""
    return ir.SymbolTable(module.operation)[ENTRY_POINT].operation
