"""Formats numbers for people to read. What was not measured is a dash."""

import math

UNMEASURED = "-"


def figure(value: float | None) -> str:
    """Format a number with two decimals below 10, one below 100, and otherwise none."""
    if value is None:
        return UNMEASURED
    size = abs(value)
    return f"{value:.{0 if size >= 99.95 else 1 if size >= 9.995 else 2}f}"


def duration(microseconds: float | None) -> str:
    """Format a time in us, ms or s, whichever suits its size."""
    if microseconds is None:
        return UNMEASURED
    if microseconds >= 999_500:
        return f"{figure(microseconds / 1e6)} s"
    if microseconds >= 999.5:
        return f"{figure(microseconds / 1e3)} ms"
    return f"{figure(microseconds)} us"


def percent(fraction: float | None) -> str:
    """Format a fraction as a whole percentage, or as "<1%" if it would round to zero."""
    if fraction is None:
        return UNMEASURED
    return "<1%" if 0 < fraction <= 0.005 else f"{fraction:.0%}"


def change(ratio: float | None) -> str:
    """Format a ratio of new to old as a signed percentage."""
    return UNMEASURED if ratio is None else f"{ratio - 1:+z.1%}"


def speed(ratio: float | None) -> str:
    """Format a speed ratio, such as "1.25x"."""
    if ratio is None:
        return UNMEASURED
    return f"{ratio:.3f}x" if ratio < 0.1 else f"{figure(ratio)}x"


def relative_error(error: float | None) -> str:
    """Format an error in scientific notation, such as "1.2e-07"."""
    if error is None:
        return UNMEASURED
    return f"{error:.1e}" if error and math.isfinite(error) else f"{error:g}"


def counted(number: int, noun: str) -> str:
    """Format a number and its noun, such as "1 case" or "1,200 cases"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number_of_bytes: int | None) -> str:
    """Format a number of bytes in B, KiB, MiB or GiB."""
    if number_of_bytes is None:
        return UNMEASURED
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if number_of_bytes >= scale:
            return f"{figure(number_of_bytes / scale)} {unit}"
    return f"{number_of_bytes} B"


def added_time(microseconds: float | None) -> str:
    """Format a difference in time, always with its sign."""
    if microseconds is None:
        return UNMEASURED
    return f"{'-' if microseconds < 0 else '+'}{duration(abs(microseconds))}"
