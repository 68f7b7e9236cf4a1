"""The comparison and selection instructions: setp, set, selp and slct."""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator import decoder, floats
from stridewise.runtime_bench.simulator.bit_ops import LOGIC
from stridewise.runtime_bench.simulator.decoder import Decoder, Run
from stridewise.runtime_bench.simulator.lanes import Array, join, split, uniform
from stridewise.runtime_bench.simulator.machine import Machine

_Tests = dict[str, Callable[[Array, Array], Array]]
_EQUALITY: _Tests = {"eq": np.equal, "ne": np.not_equal}
_ORDER: _Tests = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UNSIGNED_ORDER = dict(zip(("lo", "ls", "hi", "hs"), _ORDER.values()))
_FLOAT_TESTS: _Tests = {
    **_ORDER,
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_SELECTABLE = (*decoder.BITS, *decoder.INTEGERS, "f32", "f64")


def _comparison(d: Decoder, scalar: str, negation: bool) -> Callable[[Machine], list[Array]]:
    """Decode the comparison of a setp or set, and return a function that gives its outcomes.

    A packed pair has one outcome for each element. A scalar has one, followed by its negation if
    `negation` is set.
    """
    if scalar in decoder.FLOATS:
        tests = _FLOAT_TESTS
    elif scalar in decoder.BITS:
        tests = _EQUALITY
    else:
        tests = _EQUALITY | _ORDER | (_UNSIGNED_ORDER if scalar[0] == "u" else {})
    test, logic = tests[d.need(*tests)], d.take(*LOGIC)
    name, flushes = scalar.removesuffix("x2"), scalar in decoder.FLOATS and d.flag("ftz")
    if name == "bf16":
        d.since(90)
    operands = d.exactly(4 if logic else 3)
    left, right = (d.source(operand, scalar) for operand in operands[1:3])
    other = d.source(operands[3], "pred") if logic else None

    def values(operand: Array) -> list[Array]:
        parts = [operand] if name == scalar else split(operand, 2)
        parts = [floats.decode(part, name) for part in parts]
        return [floats.flush(part, name) for part in parts] if flushes else parts

    def compare(machine: Machine) -> list[Array]:
        if scalar in decoder.FLOATS:
            outcomes = list(map(test, values(left(machine)), values(right(machine))))
        else:
            outcomes = [test(left(machine), right(machine))]
        if negation and name == scalar:
            outcomes.append(~outcomes[0])
        if logic and other:
            return [LOGIC[logic](outcome, other(machine)) for outcome in outcomes]
        return outcomes

    return compare


@decoder.instruction("setp")
def _set_predicate(d: Decoder) -> Run:
    results = d.items(d.operands[0]) if d.operands else ()
    compare = _comparison(
        d, d.need(*decoder.BITS, *decoder.INTEGERS, *decoder.FLOATS), len(results) == 2
    )
    sinks = [d.sink(result, "pred") for result in results]

    def run(machine: Machine) -> None:
        for sink, outcome in zip(sinks, compare(machine)):
            sink(machine, outcome)

    return run


@decoder.instruction("set")
def _set_value(d: Decoder) -> Run:
    result = d.need("u16", "s16", "u32", "s32", "f32", *decoder.HALF_TYPES)
    scalar = d.need(*decoder.BITS, *decoder.INTEGERS, *decoder.FLOATS)
    compare, sink = _comparison(d, scalar, False), d.sink(d.operands[0], result)
    if result in decoder.FLOATS:
        true = floats.encode(np.ones((1, 1)), result.removesuffix("x2"))
    else:
        true = uniform(-1, decoder.width(result) // (2 if scalar.endswith("x2") else 1))
    return lambda machine: sink(machine, join([true * x for x in compare(machine)]))


def _select(a: Array, b: Array, condition: Array) -> Array:
    if condition.size == 1:
        return a if condition.item() else b
    return np.where(condition, a, b)


@decoder.instruction("selp")
def _select_by_predicate(d: Decoder) -> Run:
    return d.compute(_select, *[d.need(*_SELECTABLE)] * 3, "pred")


@decoder.instruction("slct")
def _select_by_sign(d: Decoder) -> Run:
    scalar, tested = d.need(*_SELECTABLE), d.need("s32", "f32")
    flushes = tested == "f32" and d.flag("ftz")

    def select(a: Array, b: Array, c: Array) -> Array:
        return _select(a, b, (floats.flush(c, "f32") if flushes else c) >= 0)

    return d.compute(select, *[scalar] * 3, tested)
