"""Reads a module in which IREE has translated each kernel but not yet serialized it."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from iree.compiler import ir

from stridewise.errors import CompileError
from stridewise.passes.artifact import ENTRY_POINT, Dispatch, Interface, Listing
from stridewise.passes.compiler.stock_kernels import read_stock_kernel
from stridewise.passes.export.locations import origin_of

# The bits of a binding's access.
READS, WRITES = 1, 2

_LOCAL_MEMORY = "workgroup_local_memory"
_ARENA_SIZE = "iree.abi.transients.size.constant"
_TRANSFERS = {"stream.cmd.copy": "copy", "stream.cmd.fill": "fill"}


@dataclass(frozen=True)
class Export:
    """A kernel: its declaration, and the module that holds its code."""

    declaration: ir.Operation
    code: ir.Operation

    @property
    def name(self) -> str:
        return str(self.declaration.attributes["sym_name"].value)

    @property
    def local_memory_bytes(self) -> int:
        attributes = self.declaration.attributes
        return int(attributes[_LOCAL_MEMORY].value) if _LOCAL_MEMORY in attributes else 0

    def clear_local_memory(self) -> None:
        if self.local_memory_bytes:
            del self.declaration.attributes[_LOCAL_MEMORY]


def _children(op: ir.Operation, name: str | None = None) -> Iterator[ir.Operation]:
    for region in op.regions:
        for block in region:
            yield from (c.operation for c in block if name in (None, c.operation.name))


def descendants(op: ir.Operation, name: str | None = None) -> Iterator[ir.Operation]:
    for child in _children(op):
        if name in (None, child.name):
            yield child
        yield from descendants(child, name)


def constant_of(value: ir.Value) -> int | None:
    known = getattr(value.owner, "name", None) == "arith.constant"
    return int(value.owner.attributes["value"].value) if known else None


def variants_of(module: ir.Module) -> list[ir.Operation]:
    executables = _children(module.operation, "hal.executable")
    return [variant for op in executables for variant in _children(op, "hal.executable.variant")]


def exports_of(module: ir.Module) -> list[Export]:
    return [
        Export(declaration, next(_children(variant, "builtin.module")))
        for variant in variants_of(module)
        for declaration in _children(variant, "hal.executable.export")
    ]


def entry_of(module: ir.Module) -> ir.Operation:
    return ir.SymbolTable(module.operation)[ENTRY_POINT].operation


def arena_bytes_of(module: ir.Module) -> int:
    reflection = entry_of(module).attributes.get("iree.reflection", ())
    if _ARENA_SIZE in reflection:
        return int(reflection[_ARENA_SIZE].value)
    if "iree.abi.transients.size" in reflection:
        # IREE does not check the arena's length, and a short one corrupts the heap.
        raise CompileError("the size of the intermediates depends on the data")
    return 0


def check_assertions(module: ir.Module) -> None:
    """For some ops that it cannot lower, IREE compiles a program whose every call fails."""
    for op in descendants(entry_of(module), "cf.assert"):
        if constant_of(op.operands[0]) == 0:
            where = " at ".join(filter(None, origin_of(op.location))) or "an op"
            raise CompileError(f"IREE cannot lower {where}: {op.attributes['msg'].value}")


def launches_of(
    module: ir.Module,
    generated: Mapping[str, Dispatch],
    listings: Mapping[str, Listing],
    interface: Interface,
) -> tuple[list[Dispatch], int]:
    """The launches of one call, in order, and the bytes of the intermediates that they create.

    Work hoisted to load time is not among them.
    """
    stock = functools.cache(lambda name: read_stock_kernel(name, listings.get(name, Listing()).ir))
    dispatches, created = [], 0
    for op in descendants(entry_of(module)):
        if op.name == "stream.cmd.dispatch":
            name = op.attributes["entry_points"][0].value[-1]
            if dispatch := generated.get(name):
                created += sum(spec.nbytes for spec in dispatch.operands[-1:])
            else:
                dispatch = stock(name).dispatch
                created += stock(name).new_bytes
        elif op.name in _TRANSFERS:
            dispatch = _transfer(op)
        else:
            continue
        path, source = origin_of(op.location)
        dispatches.append(replace(dispatch, module=path, source=source))
    arena = arena_bytes_of(module)
    intermediates = created - sum(spec.nbytes for spec in interface.outputs)
    # The arena also holds alignment, and tensors that only a fill or a copy writes.
    return dispatches, max(intermediates, arena) if arena else 0


def _transfer(op: ir.Operation) -> Dispatch:
    name = _TRANSFERS[op.name]
    length = constant_of(op.operands[3 if name == "fill" else 6])
    passes = 1 if name == "fill" else 2
    return Dispatch(name, "copy", flops=0, bytes=length and passes * length)
