"""Converts between f32 and the 8-bit floats with integer ops, which every target has."""

from stridewise.core.dtypes import E4M3, F32, I32, DType
from stridewise.passes.ir.terms import Term, where


def _format(dtype: DType) -> tuple[int, int]:
    """Return the bits of the fraction, and the bias of the exponent."""
    return (3, 7) if dtype == E4M3 else (2, 15)


def decoded(code: Term, dtype: DType) -> Term:
    """Return the f32 that the lowest byte of an i32 stands for."""
    (fraction, bias), size = _format(dtype), code & 0x7F
    bits = (size << 23 - fraction) + (127 - bias << 23)
    # A subnormal is not shifted into one of f32's, since GPUs may flush those.
    small = (size.to(F32) * 2.0 ** (1 - bias - fraction)).bits_as(I32)
    bits = where(size < 1 << fraction, small, bits)
    bits = where(size >= (0x7F if dtype == E4M3 else 0x7C), bits | 0x7F800000, bits)
    return (bits | (code & 0x80) << 24).bits_as(F32)


def encoded(x: Term, dtype: DType) -> Term:
    """Return, in an i32, the code that is nearest to an f32, with torch's rule for an overflow."""
    (fraction, bias), bits = _format(dtype), x.bits_as(I32)
    size, dropped = bits & 0x7FFFFFFF, 23 - fraction
    normal = size - (127 - bias << 23) + ((1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped
    # In a sum with this power of two, f32's last place is that of a subnormal.
    rounder = 127 - bias + dropped + 1
    small = (size.bits_as(F32) + 2.0 ** (rounder - 127)).bits_as(I32) - (rounder << 23)
    code, top = where(size < 128 - bias << 23, small, normal), 0x7E if dtype == E4M3 else 0x7C
    return where(size > 0x7F800000, 0x7F, where(code > top, top, code)) | (bits >> 24 & 0x80)
