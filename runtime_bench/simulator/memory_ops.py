"""The load, store and prefetch instructions, for every state space."""

from collections.abc import Callable
from functools import partial

import numpy as np

from stridewise.runtime_bench.simulator import decoder
from stridewise.runtime_bench.simulator.decoder import Decoder, Run
from stridewise.runtime_bench.simulator.lanes import UNSIGNED, Array, Fault, both, join, uniform
from stridewise.runtime_bench.simulator.linker import PARAMETERS_START
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.operands import AddressOperand, NameOperand, Operand
from stridewise.runtime_bench.simulator.spaces import WINDOW, WINDOWS, MemoryRequest, Space

SHARED = ("shared", "shared::cta", "shared::cluster")
SCOPES = ("cta", "cluster", "gpu", "sys")
PREFETCHES = ("L2::64B", "L2::128B", "L2::256B")
_SPACES = ("global", "local", "const", "param", "param::entry", "param::func", *SHARED)
_TYPES = (*decoder.BITS, *decoder.INTEGERS, "b8", "u8", "s8", "f32", "f64")
_PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")

Requests = Callable[[Machine], list[tuple[Space, MemoryRequest]]]


def without_cache_policy(d: Decoder) -> tuple[Operand, ...]:
    """Drop any cache-policy operand, which changes no result, and return the other operands."""
    if d.flag("L2::cache_hint") and d.operands:
        d.source(d.operands[-1], "b64")
        d.operands = d.operands[:-1]
    return d.operands


def requests(d: Decoder, space: str | None, operand: Operand, size: int, strong: bool) -> Requests:
    """Return a closure that gives the active threads' request to each state space.

    If `space` is None, the address is generic, so threads may reach different spaces.
    """
    symbol = operand.base if isinstance(operand, AddressOperand) else None
    name = space.partition(":")[0] if space else None
    if isinstance(symbol, NameOperand):
        if name not in (None, symbol.space) and (name, symbol.space) != ("param", "local"):
            raise Fault(f"the variable is in .{symbol.space}, not in .{name}")
        name = symbol.space
    address = d.address(operand)
    if d.name == "ld":
        d.op.loads = name not in ("local", "param")
    elif d.name in ("st", "atom", "red") and name in (None, "global"):
        assert isinstance(operand, AddressOperand)
        d.op.stores = operand, size
    if name:
        return lambda m: [(m.space(name), m.request(address(m), m.mask, size, strong))]
    return partial(_generic_requests, address, size, strong)


def _generic_requests(
    address: Callable[[Machine], Array], size: int, strong: bool, machine: Machine
) -> list[tuple[Space, MemoryRequest]]:
    addresses, found = address(machine), []
    elsewhere = machine.active
    for name, start in WINDOWS.items():
        inside = both(machine.mask, addresses // WINDOW == start // WINDOW)
        if inside.any():
            elsewhere = elsewhere & ~inside
            request = machine.request(addresses - start, inside, size, strong)
            found.append((machine.space(name), request))
    if elsewhere.any():
        found.append((machine.space("global"), machine.request(addresses, elsewhere, size, strong)))
    return found


def _shape(d: Decoder, space: str | None) -> tuple[str, int, int]:
    """Consume an access's type and vector size, and return both with its size in bytes."""
    count, scalar = int((d.take("v2", "v4", "v8") or "v1")[1]), d.need(*_TYPES)
    size = count * decoder.width(scalar) // 8
    if size > 16:
        d.since(100)
        if size > 32 or space not in (None, "global"):
            raise Fault(f"no access to this space has {size} bytes")
    return scalar, count, size


def _ordering(d: Decoder, synchronizing: str) -> tuple[bool, bool]:
    """Consume the memory-order and cache modifiers of a load or a store.

    Return whether the access is strong, and whether it has the order `synchronizing`, which is
    "acquire" for a load, and "release" for a store.
    """
    order = d.take("weak", "volatile", "relaxed", synchronizing)
    if order in ("relaxed", synchronizing):
        d.need(*SCOPES)
    for level in ("L1", "L2"):
        d.take(*(f"{level}::{priority}" for priority in _PRIORITIES))
    without_cache_policy(d)
    return order not in (None, "weak"), order == synchronizing


@decoder.instruction("ld", "ldu")
def _load(d: Decoder) -> Run:
    space = d.take(*_SPACES)
    strong, acquires = _ordering(d, "acquire")
    d.take("ca", "cg", "cs", "lu", "cv")
    d.take(*PREFETCHES)
    if space == "global":
        d.flag("nc")
    scalar, count, size = _shape(d, space)
    results, operand = d.exactly(2)
    ask, part = requests(d, space, operand, size, strong), UNSIGNED[decoder.width(scalar)]
    sinks = [d.sink(result, scalar, wider=True) for result in d.items(results, count)]
    offset = _parameter_offset(d, operand, size)

    def run(machine: Machine) -> None:
        parameters = machine.memories.parameters.data
        if offset is not None and offset + size <= len(parameters):
            parts = parameters[offset : offset + size].view(part)[None, None]
        else:
            parts = _gather(machine, ask(machine))[:, :, None].view(part)
        for number, sink in enumerate(sinks):
            sink(machine, parts[:, :, number])
        machine.polled |= strong
        if acquires:
            machine.clocks.acquire(machine.mask)

    return run


def _parameter_offset(d: Decoder, operand: Operand, size: int) -> int | None:
    if isinstance(operand, AddressOperand) and isinstance(operand.base, NameOperand):
        offset = operand.base.address + operand.offset - PARAMETERS_START
        if operand.base.space == "param" and offset >= 0 and offset % size == 0:
            d.op.parameter = operand.base.address
            return offset
    return None


def _gather(machine: Machine, asked: list[tuple[Space, MemoryRequest]]) -> Array:
    if len(asked) == 1:
        space, request = asked[0]
        return space.load(request)
    values = np.zeros(machine.shape, asked[0][1].item)
    for space, request in asked:
        np.copyto(values, space.load(request), where=both(request.mask, machine.active))
    return values


@decoder.instruction("st")
def _store(d: Decoder) -> Run:
    space = d.take(*(name for name in _SPACES if name != "const"))
    strong, releases = _ordering(d, "release")
    d.take("wb", "cg", "cs", "wt")
    scalar, count, size = _shape(d, space)
    operand, values = d.exactly(2)
    ask = requests(d, space, operand, size, strong)
    sources = [d.source(value, scalar, wider=True) for value in d.items(values, count)]

    def run(machine: Machine) -> None:
        items = join([source(machine) for source in sources])
        for space, request in ask(machine):
            space.store(request, items.view(request.item))
        machine.stores += 1
        if releases:
            machine.clocks.release(machine.mask)

    return run


@decoder.instruction("createpolicy")
def _create_policy(d: Decoder) -> Run:
    d.need("fractional")
    priorities = [f"L2::{priority}" for priority in _PRIORITIES[:4]]
    d.need(*priorities)
    d.take(*priorities)
    fraction = ["f32"] * (len(d.operands) > 1)
    return d.compute(lambda *_: uniform(0, 64), d.need("b64"), *fraction)


@decoder.instruction("prefetch", "prefetchu")
def _prefetch(d: Decoder) -> Run:
    d.take("global", "local")
    d.need("L1", "L2", "L2::evict_last", "L2::evict_normal")
    d.address(d.exactly(1)[0])
    return lambda machine: None
