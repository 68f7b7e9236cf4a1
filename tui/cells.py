"""Formats values as styled text for the dashboard.

Whatever came from a file passes through `plain`, and is never read as markup.
"""

import math
from collections.abc import Iterable

from textual.content import Content

from stridewise.core.layout import lettered
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.results import MODEL, STEP
from stridewise.text import printable
from stridewise.tui.themes import BAD, COMPUTE, COPY, DOUBTFUL, FAINT, GOOD, MUTED

ESTIMATE = "≈"
BAR_WIDTH = 10
SHARE_WIDTH = BAR_WIDTH + 7

_LOOK_OF_STATUS = {
    "ok": ("✓", GOOD),
    "unverified": ("?", DOUBTFUL),
    "wrong": ("✗", f"bold {BAD}"),
    "failed": ("✗", f"bold {BAD}"),
    "skipped": ("○", DOUBTFUL),
}


def plain(text: str | None, style: str = "") -> Content:
    """Return text with control characters escaped, or a muted dash if there is no text."""
    if not text or text == units.UNMEASURED:
        return Content.styled(units.UNMEASURED, MUTED)
    return Content.styled(printable(text), style) if style else Content(printable(text))


def bar(fraction: float, copies: float = 0, width: int = BAR_WIDTH) -> Content:
    """Draw a horizontal bar that is filled to `fraction`.

    `copies` is the share of the filled part that only moves data. It has its own shape as well as
    its own colour, for NO_COLOR.
    """
    filled = math.ceil(_clamped(fraction) * width - 1e-9)
    copied = round(_clamped(copies) * filled)
    return Content.assemble(
        ("━" * (filled - copied), COMPUTE), ("═" * copied, COPY), ("─" * (width - filled), FAINT)
    )


def share(part: float | None, whole: float | None, longest: float | None, copies: float) -> Content:
    """Draw `part` as a percentage of `whole`, followed by a bar.

    Bars are scaled to `longest`, or those of a long table would be too short to see.
    """
    if part is None or not whole or not longest:
        return plain(None).pad_left(5)
    return Content.assemble(f"{part / whole:6.1%} ", bar(part / longest, copies))


def speed(ratio: float | None) -> Content:
    """Format a speed ratio, coloured as good or bad if it is more than 5% from 1."""
    style = "" if ratio is None or 0.95 <= ratio <= 1.05 else GOOD if ratio > 1 else BAD
    return plain(units.speed(ratio), style)


def status(name: str, reason: str | None = None) -> Content:
    """Format a case's status with its symbol, and the first line of the reason."""
    mark, style = _LOOK_OF_STATUS[name]
    label = Content.styled(f"{mark} {name}", style)
    return Content.assemble(label, "  ", plain(reason.splitlines()[0])) if reason else label


def paragraphs(text: str) -> str:
    """Return text with tabs expanded and control characters escaped, but line breaks kept."""
    return "\n".join(printable(line.expandtabs(4)) for line in text.splitlines())


def case_name(name: str, op: str) -> str:
    """Return a case's name for display, with its layouts in letters.

    The names of matmuls and norms end in layouts, which may be axis numbers.
    """
    start, space, layouts = name.rpartition(" ")
    return name if op in (MODEL, STEP) or not space else f"{start} {lettered(layouts)}"


def dimensions(sizes: Iterable[int], separator: str = "x") -> str:
    """Join sizes into a text such as "4x64x56x56"."""
    return separator.join(map(str, sizes))


def _clamped(fraction: float) -> float:
    return min(fraction, 1) if fraction > 0 else 0
