"""atom and red. Threads that meet at one address take their turns in the order of their numbers."""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator import floats
from stridewise.runtime_bench.simulator.bit_ops import LOGIC
from stridewise.runtime_bench.simulator.decoder import (
    DTYPES,
    FLOATS,
    HALVES,
    Decoder,
    Run,
    instruction,
)
from stridewise.runtime_bench.simulator.float_ops import extreme
from stridewise.runtime_bench.simulator.lanes import Array, spread
from stridewise.runtime_bench.simulator.machine import Machine
from stridewise.runtime_bench.simulator.memory_ops import (
    SCOPES,
    SHARED,
    requests,
    without_cache_policy,
)
from stridewise.runtime_bench.simulator.spaces import Target

_Update = Callable[..., Array]
_WORDS = ("u32", "s32", "u64", "s64")
_UPDATES: dict[str, tuple[_Update, tuple[str, ...]]] = {
    **{name: (function, ("b32", "b64")) for name, function in LOGIC.items()},
    "exch": (lambda old, new: new, ("b32", "b64")),
    "cas": (
        lambda old, guess, new: np.asarray(np.where(old == guess, new, old)),
        ("b16", "b32", "b64"),
    ),
    "add": (np.add, (*_WORDS, *FLOATS)),
    "min": (np.minimum, (*_WORDS, *HALVES)),
    "max": (np.maximum, (*_WORDS, *HALVES)),
    "inc": (lambda old, limit: np.where(old >= limit, 0, old + 1), ("u32",)),
    "dec": (lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1), ("u32",)),
}


@instruction("atom", "red")
def _atomic(d: Decoder) -> Run:
    space, name = d.take("global", *SHARED), d.need(*_UPDATES)
    order = d.take("relaxed", "acquire", "release", "acq_rel")
    d.take(*SCOPES)
    update, scalars = _UPDATES[name]
    count, scalar = int((d.take("v2", "v4", "v8") or "v1")[1]), d.need(*scalars)
    if count > 1 or scalar.startswith("bf16"):
        d.since(90)
    if scalar in HALVES:
        d.need("noftz")
        update = _on_halves(name, scalar.removesuffix("x2"))
    elif scalar == "f32" and space not in SHARED:
        update = _add_flushing
    without_cache_policy(d)
    returns, dtype = d.name == "atom", DTYPES[scalar]
    operands = d.exactly(returns + 2 + (name == "cas"))
    ask = requests(d, space, operands[returns], count * dtype.itemsize, strong=True)
    sources = [[d.source(x, scalar) for x in d.items(v, count)] for v in operands[returns + 1 :]]
    sinks = [d.sink(x, scalar) for x in d.items(operands[0], count)] if returns else []
    d.op.loads = True

    def run(machine: Machine) -> None:
        values = [
            np.stack([spread(source(machine), machine.shape).reshape(-1) for source in vector], 1)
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
    return floats.flush(floats.flush(old, "f32") + floats.flush(value, "f32"), "f32")


def _on_halves(name: str, half: str) -> _Update:
    def update(old: Array, value: Array) -> Array:
        a, b = (floats.decode(x.view(np.uint16), half) for x in (old, value))
        result = a + b if name == "add" else extreme(a, b, name == "min")
        return floats.encode(result, half).view(old.dtype)

    return update


def _apply(target: Target, update: _Update, values: list[Array], before: Array) -> None:
    """In rounds, each of which has one thread for every place that some thread still waits for."""
    order = np.argsort(target.places, kind="stable")
    places, threads = target.places[order], target.threads[order]
    turn = np.flatnonzero(np.diff(places, prepend=-1))
    ends = np.append(turn[1:], len(places))
    while len(turn):
        at, who = places[turn], threads[turn]
        before[who] = old = target.items.take(at).view(before.dtype).reshape(len(at), -1)
        new = update(old, *(value[who] for value in values))
        target.items.put(at, new.view(target.items.dtype))
        more = turn + 1 < ends
        turn, ends = turn[more] + 1, ends[more]
