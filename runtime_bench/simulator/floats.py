"""The floating-point formats of PTX, and correct rounding to them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from stridewise.runtime_bench.simulator.lanes import Array

ROUNDINGS = ("rn", "rz", "rm", "rp")


@dataclass(frozen=True)
class Format:
    """A floating-point format. `precision` counts the significand's bits, with the implicit one."""

    bits: int
    precision: int
    lowest_exponent: int
    largest: float


FORMATS = {
    "f64": Format(64, 53, -1022, float(np.finfo(np.float64).max)),
    "f32": Format(32, 24, -126, (2 - 2**-23) * 2.0**127),
    "tf32": Format(32, 11, -126, (2 - 2**-10) * 2.0**127),
    "bf16": Format(16, 8, -126, (2 - 2**-7) * 2.0**127),
    "f16": Format(16, 11, -14, 65504.0),
    "e5m2": Format(8, 3, -14, 57344.0),
    "e4m3": Format(8, 4, -6, 448.0),
}


@cache
def _table(name: str) -> Array:
    """Return the f32 value of every bit pattern of f16, e5m2 or e4m3.

    For f16, a lookup is faster than numpy's conversion.
    """
    if name == "f16":
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    if name == "e5m2":
        return _table("f16")[::256].copy()
    exponent, fraction = np.divmod(np.arange(128), 8)
    values = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


def decode(bits: Array, name: str) -> Array:
    """Return the values that bits of the format `name` stand for, as f32, or as f64 for f64."""
    if name in ("f32", "f64"):
        return bits.view(np.float32 if name == "f32" else np.float64)
    if name == "tf32":
        return (bits.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    if name == "bf16":
        return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return _table(name).take(bits, mode="wrap")


def encode(values: Array, name: str, rounding: str = "rn") -> Array:
    """Round values once to the format `name`, and return their bits."""
    if rounding != "rn" or name not in ("f64", "f32", "f16"):
        values = _round(values.astype(np.float64, copy=False), FORMATS[name], rounding)
    if name == "f64":
        return values.astype(np.float64, copy=False).view(np.uint64)
    if name == "f32":
        return values.astype(np.float32, copy=False).view(np.uint32)
    if name == "f16":
        bits = values.astype(np.float16).view(np.uint16)
    elif name == "tf32":
        bits = values.astype(np.float32).view(np.uint32)
    elif name == "bf16":
        bits = (values.astype(np.float32).view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    else:
        magnitudes = np.searchsorted(_table(name)[:128], np.abs(values))
        bits = (magnitudes + 128 * np.signbit(values)).astype(np.uint8)
    return np.where(np.isnan(values), bits.dtype.type((1 << FORMATS[name].bits - 1) - 1), bits)


def to_integral(values: Array, rounding: str) -> Array:
    """Round values to whole numbers in a PTX rounding mode, keeping their float type."""
    if rounding == "rna":
        return np.asarray(np.trunc(values + np.copysign(0.5, values)))
    function = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}[rounding]
    return np.asarray(function(values))


def _round(values: Array, to: Format, rounding: str) -> Array:
    last_place = np.maximum(np.frexp(values)[1] - 1, to.lowest_exponent) - (to.precision - 1)
    rounded = np.ldexp(to_integral(np.ldexp(values, -last_place), rounding), last_place)
    beyond = (np.abs(rounded) > to.largest) & np.isfinite(values)
    if not beyond.any():
        return np.asarray(rounded)
    above = to.largest if rounding in ("rz", "rm") else np.inf
    below = -to.largest if rounding in ("rz", "rp") else -np.inf
    return np.where(beyond, np.where(values > 0, above, below), rounded)


def flush(values: Array, name: str) -> Array:
    """Replace the subnormal numbers of the format `name` with zeros of the same sign."""
    tiny = np.abs(values) < 2.0 ** FORMATS[name].lowest_exponent
    return np.where(tiny, values * 0, values)


def saturate(values: Array) -> Array:
    """Clamp values to [0, 1] as .sat does, turning NaN into 0."""
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)


def rectify(values: Array) -> Array:
    """Replace negative values with 0 as .relu does, keeping NaN."""
    return np.where(values <= 0, 0, values).astype(values.dtype)
