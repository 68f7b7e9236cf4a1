"""The cvt instruction, which converts between all the integer and float types."""

from collections.abc import Callable

import numpy as np

from stridewise.runtime_bench.simulator import decoder, exact, floats
from stridewise.runtime_bench.simulator.decoder import Decoder, Run
from stridewise.runtime_bench.simulator.floats import FORMATS, ROUNDINGS
from stridewise.runtime_bench.simulator.lanes import Array, Fault, join, split
from stridewise.runtime_bench.simulator.machine import Machine

_INTEGERS = (*decoder.INTEGERS, "u8", "s8")
_TYPES = (*_INTEGERS, *decoder.FLOATS, "tf32", "e4m3x2", "e5m2x2")
_TO_INTEGRAL = tuple(f"{rounding}i" for rounding in ROUNDINGS)

_Convert = Callable[[Array], Array]


@decoder.instruction("cvt")
def _convert(d: Decoder) -> Run:
    result, origin = d.need(*_TYPES), d.need(*_TYPES)
    to, start = result.removesuffix("x2"), origin.removesuffix("x2")
    if {to, start} & {"e4m3", "e5m2"}:
        d.since(89)
    if to in _INTEGERS:
        convert = _between_integers(d, to) if start in _INTEGERS else _to_integer(d, to, start)
    else:
        convert = _to_float(d, to, start)
    first, *operands = d.exactly(3 if to != result and start == origin else 2)
    sources = [d.source(operand, origin, wider=True) for operand in reversed(operands)]
    sink = d.sink(first, result, wider=True)
    if to == result:
        if start != origin:
            raise Fault(f"a .{origin} does not convert to a .{result}")
        (source,) = sources
        return lambda machine: sink(machine, convert(source(machine)))

    def pair(machine: Machine) -> None:
        parts = [source(machine) for source in sources]
        parts = parts if start == origin else split(parts[0], 2)
        sink(machine, join([convert(part) for part in parts]))

    return pair


def _between_integers(d: Decoder, to: str) -> _Convert:
    dtype = decoder.DTYPES[to]
    if not d.flag("sat"):
        return lambda a: a.astype(dtype)

    def saturate(a: Array) -> Array:
        own, other = np.iinfo(a.dtype), np.iinfo(dtype)
        return np.asarray(np.clip(a, max(own.min, other.min), min(own.max, other.max)), dtype)

    return saturate


def _to_integer(d: Decoder, to: str, start: str) -> _Convert:
    rounding, flushes, dtype = d.need(*_TO_INTEGRAL)[:2], d.flag("ftz"), decoder.DTYPES[to]
    d.flag("sat")  # A conversion from float to integer always saturates.
    limits = np.iinfo(dtype)
    of_nan = 1 << limits.bits - 1 if start == "f64" or limits.bits == 64 else 0

    def convert(a: Array) -> Array:
        values = floats.decode(a, start)
        values = floats.flush(values, start) if flushes else values
        values = floats.to_integral(values.astype(np.float64), rounding)
        result = np.maximum(values, limits.min).astype(dtype)
        result[values >= float(limits.max)] = limits.max
        result[np.isnan(values)] = np.array(of_nan, np.uint64).astype(dtype)
        return np.asarray(result)

    return convert


def _to_float(d: Decoder, to: str, start: str) -> _Convert:
    integral = d.take(*_TO_INTEGRAL) if to == start else None
    widens = start in FORMATS and FORMATS[start].precision <= FORMATS[to].precision
    if widens or {to, start} == {"f16", "bf16"}:
        rounding = d.take(*ROUNDINGS) or "rn"
    else:
        rounding = d.need(*ROUNDINGS, *["rna"] * (to == "tf32"))
    flushes, clamp = d.flag("ftz"), d.take("sat", "relu")
    finite = d.need("satfinite") if FORMATS[to].bits == 8 else d.take("satfinite")
    largest = FORMATS[to].largest

    def convert(a: Array) -> Array:
        values = floats.decode(a, start) if start in FORMATS else _from_integer(a, to, rounding)
        if flushes and start == "f32":
            values = floats.flush(values, start)
        if integral:
            values = floats.to_integral(values, integral[:2])
        if clamp:
            values = floats.saturate(values) if clamp == "sat" else floats.rectify(values)
        bits = floats.encode(np.clip(values, -largest, largest) if finite else values, to, rounding)
        return floats.flush(floats.decode(bits, to), to) if flushes and to == "f32" else bits

    return convert


def _from_integer(a: Array, to: str, rounding: str) -> Array:
    """Convert integers to f64, such that rounding on to `to` equals rounding them directly."""
    if a.itemsize < 8 or (to, rounding) == ("f64", "rn"):
        return a.astype(np.float64)
    high, low = (a >> 32).astype(np.float64) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64)
    add = exact.by_fractions("add", rounding) if to == "f64" else exact.odd_sum
    return add(high, low)
