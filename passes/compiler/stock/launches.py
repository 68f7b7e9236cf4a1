"""What one call of a compiled module launches, and the memory that it needs."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from iree.compiler import ir

from stridewise.core.artifact import Dispatch, Interface, Listing
from stridewise.errors import CompileError
from stridewise.passes.compiler.stock.kernels import read_stock_kernel
from stridewise.passes.ir.executables import constant_of, entry_of
from stridewise.passes.ir.locations import origin_of
from stridewise.passes.ir.modules import descendants

_ARENA_SIZE = "iree.abi.transients.size.constant"
_TRANSFERS = {"stream.cmd.copy": "copy", "stream.cmd.fill": "fill"}


def arena_bytes_of(module: ir.Module) -> int:
    """Return the arena's size as IREE computed it, or raise if that depends on the data."""
    reflection = entry_of(module).attributes.get("iree.reflection", ())
    if _ARENA_SIZE in reflection:
        return int(reflection[_ARENA_SIZE].value)
    if "iree.abi.transients.size" in reflection:
        # IREE does not check the arena's length, and a short one corrupts the heap.
        raise CompileError("the size of the intermediates depends on the data")
    return 0


def check_assertions(module: ir.Module) -> None:
    """Raise if the program has an assertion that always fails.

    For some ops that it cannot lower, IREE compiles a program whose every call fails.
    """
    for op in descendants(entry_of(module), "cf.assert"):
        if constant_of(op.operands[0]) == 0:
            where = " at ".join(filter(None, origin_of(op.location))) or "an op"
            raise CompileError(f"IREE cannot lower {where}: {op.attributes['msg'].value}")


def check_bindings(module: ir.Module, most: int) -> None:
    """Raise if a kernel has over `most` bindings. IREE compiles it, but then cannot load it."""
    for op in descendants(module.operation, "stream.cmd.dispatch"):
        if (count := len(op.opview.resources)) > most:
            where = " at ".join(filter(None, origin_of(op.location))) or "an op"
            raise CompileError(
                f"the kernel for {where} takes {count} tensors, and at most {most} can be bound"
            )


def launches_of(
    module: ir.Module,
    generated: Mapping[str, Dispatch],
    listings: Mapping[str, Listing],
    interface: Interface,
) -> tuple[list[Dispatch], int]:
    """Return the launches of one call, in order, and the bytes of their intermediates.

    Work hoisted to load time is not among them.
    """
    stock = functools.cache(lambda name: read_stock_kernel(name, listings.get(name, Listing()).ir))
    dispatches, created = [], 0
    for op in descendants(entry_of(module)):
        if op.name == "stream.cmd.dispatch":
            name = op.attributes["entry_points"][0].value[-1]
            if dispatch := generated.get(name):
                created += sum(spec.nbytes for spec in dispatch.operands[-dispatch.written :])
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
