"""The atomic instructions, atom and red.

Threads that share an address update it in thread order.
"""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator import decoder, floats, memory_ops
from stridewise.runtime_bench.simulator.bit_ops import LOGIC
from stridewise.runtime_bench.simulator.decoder import Decoder, Run
from stridewise.runtime_bench.simulator.float_ops import extreme
from stridewise.runtime_bench.simulator.lanes import Array, expand
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.spaces import Target

_Update = Callable[..., Array]
_UPDATES: dict[str, tuple[_Update, tuple[str, ...]]] = {
    **{name: (function, ("b32", "b64")) for name, function in LOGIC.items()},
    "exch": (lambda old, new: new, ("b32", "b64")),
    "cas": (
        lambda old, guess, new: np.asarray(np.where(old == guess, new, old)),
        ("b16", "b32", "b64"),
    ),
    "add": (np.add, (*decoder.WORDS, *decoder.FLOATS)),
    "min": (np.minimum, (*decoder.WORDS, *decoder.HALF_TYPES)),
    "max": (np.maximum, (*decoder.WORDS, *decoder.HALF_TYPES)),
    "inc": (lambda old, limit: np.where(old >= limit, 0, old + 1), ("u32",)),
    "dec": (lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1), ("u32",)),
}


@decoder.instruction("atom", "red")
def _atomic(d: Decoder) -> Run:
    space, name = d.take("global", *memory_ops.SHARED), d.need(*_UPDATES)
    order = d.take("relaxed", "acquire", "release", "acq_rel")
    d.take(*memory_ops.SCOPES)
    update, scalars = _UPDATES[name]
    count, scalar = int((d.take("v2", "v4", "v8") or "v1")[1]), d.need(*scalars)
    if count > 1 or scalar.startswith("bf16"):
        d.since(90)
    if scalar in decoder.HALF_TYPES:
        d.need("noftz")
        update = _half_precision_update(name, scalar.removesuffix("x2"))
    elif scalar == "f32" and space not in memory_ops.SHARED:
        update = _add_flushing
    memory_ops.without_cache_policy(d)
    returns, dtype = d.name == "atom", decoder.DTYPES[scalar]
    operands = d.exactly(returns + 2 + (name == "cas"))
    ask = memory_ops.requests(d, space, operands[returns], count * dtype.itemsize, strong=True)
    sources = [[d.source(x, scalar) for x in d.items(v, count)] for v in operands[returns + 1 :]]
    sinks = [d.sink(x, scalar) for x in d.items(operands[0], count)] if returns else []
    d.op.loads = True

    def run(machine: Machine) -> None:
        values = [
            np.stack([expand(source(machine), machine.shape).reshape(-1) for source in vector], 1)
            for vector in sources
        ]
        before = np.zeros_like(values[0])
        for space, request in ask(machine):
            for target in space.targets(request):
                _apply(target, update, values, before)
        for number, sink in enumerate(sinks):
            sink(machine, before[:, number].reshape(machine.shape))
        machine.stores += 1
        machine.polled |= returns
        if order in ("release", "acq_rel"):
            machine.clocks.release(machine.mask)
        if order in ("acquire", "acq_rel"):
            machine.clocks.acquire(machine.mask)

    return run


def _add_flushing(old: Array, value: Array) -> Array:
    """Add f32 values, flushing subnormals to zero as a global atomic add does."""
    return floats.flush(floats.flush(old, "f32") + floats.flush(value, "f32"), "f32")


def _half_precision_update(name: str, scalar: str) -> _Update:
    """Return the add, min or max update for f16 or bf16 values, single or packed."""

    def update(old: Array, value: Array) -> Array:
        a, b = (floats.decode(x.view(np.uint16), scalar) for x in (old, value))
        result = a + b if name == "add" else extreme(a, b, name == "min")
        return floats.encode(result, scalar).view(old.dtype)

    return update


def _apply(target: Target, update: _Update, values: list[Array], before: Array) -> None:
    """Apply each thread's update to memory, and record the value that it saw in `before`.

    The updates run in rounds. Each round takes one thread for every address that has any left.
    """
    order = np.argsort(target.places, kind="stable")
    places, threads = target.places[order], target.threads[order]
    cursor = np.flatnonzero(np.diff(places, prepend=-1))
    ends = np.append(cursor[1:], len(places))
    while len(cursor):
        at, who = places[cursor], threads[cursor]
        before[who] = old = target.items.take(at).view(before.dtype).reshape(len(at), -1)
        new = update(old, *(value[who] for value in values))
        target.items.put(at, new.view(target.items.dtype))
        more = cursor + 1 < ends
        cursor, ends = cursor[more] + 1, ends[more]
