"""Whole modules: reading, writing and walking them, and the attributes of their ops."""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import ENTRY_POINT, Check, Guard
from stridewise.core.serialization import from_json, to_json
from stridewise.core.sizes import Size, read_size
from stridewise.errors import InvalidValueError

WRAPPED, CHECKS, _GUARDS = "graph", "stridewise.checks", "stridewise.needs"

# The bindings try to import a module for the dialect of each op and type that they hand out, and
# remember only success. Without these stubs, failed imports take two thirds of our passes' time.
for _dialect in "torch", "torch_c":
    sys.modules.setdefault(_name := f"iree.compiler.dialects.{_dialect}", ModuleType(_name))


def parse_module(source: str | bytes, origin: str = "the program") -> ir.Module:
    """Parse text or bytecode in a context of its own."""
    context = ir.Context()
    # A thread pool would only stand between Python passes and the interpreter lock.
    context.enable_multithreading(False)
    try:
        return ir.Module.parse(source, context)
    except ir.MLIRError as error:
        raise InvalidValueError(f"{origin} is not valid MLIR: {error}") from None


def to_bytecode(module: ir.Module, version: int | None = None) -> bytes:
    """Return a module as MLIR bytecode, by default of the latest version."""
    stream = io.BytesIO()
    module.operation.write_bytecode(stream, desired_version=version)
    return stream.getvalue()


def to_listing(op: ir.Operation) -> str:
    """Return an op's IR as text for people, with large constants left out."""
    return str(op.get_asm(large_elements_limit=16, large_resource_limit=16, assume_verified=True))


def children(op: ir.Operation, name: str | None = None) -> Iterator[ir.Operation]:
    """Yield the ops directly inside an op's regions, or only those with this name."""
    for region in op.regions:
        for block in region:
            yield from (c.operation for c in block if name in (None, c.operation.name))


def descendants(op: ir.Operation, name: str | None = None) -> Iterator[ir.Operation]:
    """Yield the ops at any depth inside an op, in preorder, or only those with this name."""
    for child in children(op):
        if name in (None, child.name):
            yield child
        yield from descendants(child, name)


def graph_of(module: ir.Operation) -> ir.Operation | None:
    """Return the function on torch tensors: the entry point, or the one that it wraps."""
    symbols = ir.SymbolTable(module)
    found = (symbols[name].operation for name in (ENTRY_POINT, WRAPPED) if name in symbols)
    return next((op for op in found if op.name == "func.func" and len(op.regions[0].blocks)), None)


def checks_in(module: ir.Operation) -> tuple[Check, ...]:
    """Return a module's run-time checks. If there are any, the last result says which failed."""
    found = from_attribute(module.attributes[CHECKS]) if CHECKS in module.attributes else ()
    return from_json(tuple[Check, ...], found)


def guards_in(module: ir.Operation) -> tuple[Guard, ...]:
    """Return the guards on dynamic sizes that a module has collected."""
    found = from_attribute(module.attributes[_GUARDS]) if _GUARDS in module.attributes else ()
    return from_json(tuple[Guard, ...], to_json(found))


def add_guards(module: ir.Operation, guards: Iterable[Guard]) -> None:
    """Record guards on a module, except those that always hold or are there already."""
    if new := [guard for guard in guards if not guard.always_holds]:
        distinct = list(dict.fromkeys((*guards_in(module), *new)))
        module.attributes[_GUARDS] = to_attribute(to_json(distinct))


def declare_entry(arguments: Sequence[ir.Type], results: Sequence[ir.Type]) -> ir.Block:
    """Emit the function that the runtime calls, and return its empty body.

    IREE puts no wrapper around it.
    """
    attributes = {
        "sym_name": ir.StringAttr.get(ENTRY_POINT),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(arguments, results)),
        "iree.abi.stub": ir.UnitAttr.get(),
    }
    return region_of_new("util.func", attributes, arguments)


def region_of_new(
    name: str, attributes: dict[str, ir.Attribute], arguments: Sequence[ir.Type] = ()
) -> ir.Block:
    """Emit an op with one region, and return that region's empty block."""
    op = ir.Operation.create(name, attributes=attributes, regions=1)
    return op.regions[0].blocks.append(*arguments)


def to_attribute(value: Any) -> ir.Attribute:
    """Return the attribute for a number, size or string, or a tuple, list or dict of them."""
    if isinstance(value, Size):
        value = to_json(value)
    if isinstance(value, dict):
        return ir.DictAttr.get({k: to_attribute(v) for k, v in value.items() if v is not None})
    if isinstance(value, tuple | list):
        if value and all(isinstance(item, int) for item in value):
            return ir.DenseI64ArrayAttr.get(list(value))
        return ir.ArrayAttr.get(list(map(to_attribute, value)))
    if type(value) is int:
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    scalars = {bool: ir.BoolAttr.get, float: ir.FloatAttr.get_f64}
    return scalars[type(value)](value)


def from_attribute(attribute: ir.Attribute) -> Any:
    """Return the Python value of an attribute that `to_attribute` made. Arrays become tuples."""
    if isinstance(attribute, ir.DictAttr):
        entries = {entry.name: from_attribute(entry.attr) for entry in attribute}
        return read_size(entries["size"]) if [*entries] == ["size"] else entries
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(from_attribute, attribute))
    return tuple(attribute) if isinstance(attribute, ir.DenseI64ArrayAttr) else attribute.value
