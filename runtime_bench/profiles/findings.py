"""Diagnoses what holds a kernel back, as far as its figures show, and suggests a remedy."""

import re
from typing import NamedTuple

from stridewise.core.artifact import SPILL_BYTES
from stridewise.runtime_bench.profiles.results import KernelResult

# From this share of a roof on, that roof is what bounds a kernel.
_NEAR_THE_ROOF, _ABOVE_THE_ROOF = 0.6, 1.05
# About what it takes to start a launch and to wait for its threads.
_LAUNCH_US = 5
_X86_ARITHMETIC = re.compile(r"\bv?(?:add|sub|mul|div|max|min|fn?m(?:add|sub)\d+)([sp])[sd]\b")
_MOSTLY = 0.8


class Finding(NamedTuple):
    """A short verdict on a kernel's performance, and advice on what to try."""

    verdict: str
    advice: str


_IN_TORCH = Finding(
    "runs in torch",
    "The first call's FallbackWarning says why. With ops that compile, its neighbours could fuse.",
)
_AROUND_KERNELS = Finding(
    "host overhead",
    "Checking, allocating and passing a graph's tensors. A larger batch makes it matter less.",
)
_BETWEEN_GRAPHS = Finding(
    "outside our graphs",
    "Guards, autograd, and what is not compiled, such as a loss or an optimizer.",
)
_ABOVE = Finding("above the roof", "The ceilings are too low: probe again on a quiet machine.")
_AT_THE_ROOF = {
    "compute": Finding("bound by compute", "Only less arithmetic, or a narrower type, will help."),
    "memory": Finding("bound by memory", "Only fewer bytes will help: try a narrower type."),
}
_SPILLS = Finding("spills registers", "It needs a smaller tile. Tune it, if it has a schedule.")
_SMALL_GRID = Finding("too few workgroups", "Some processors have no work. Try a larger batch.")
_TOO_SMALL = Finding("too small to matter", "Launching it is most of its time.")
_SCALAR = Finding(
    "scalar code",
    "Its arithmetic takes one element at a time. Try a layout whose innermost axis is long.",
)
_BELOW = "below both roofs"


def finding_for(kernel: KernelResult, assembly: str | None = None) -> Finding | None:
    """Return the likeliest reason for a kernel's time, or None if nothing is known.

    With the `assembly`, scalar x86 code can be recognized too.
    """
    dispatch, share = kernel.dispatch, kernel.roofline
    if kernel.runs_in == "torch":
        return _IN_TORCH
    if kernel.runs_in == "host":
        return _AROUND_KERNELS if kernel.phase else _BETWEEN_GRAPHS
    if kernel.roof and share is not None and share >= _NEAR_THE_ROOF:
        return _ABOVE if share > _ABOVE_THE_ROOF else _AT_THE_ROOF[kernel.roof.bound]
    if kernel.median_us is not None and kernel.median_us < _LAUNCH_US:
        return _TOO_SMALL
    if dispatch.resources.get(SPILL_BYTES):
        return _SPILLS
    if kernel.occupancy and (kernel.occupancy.depth or 1) < 1:
        return _SMALL_GRID
    if share is None:
        return None
    widths = _X86_ARITHMETIC.findall(assembly or "")
    if widths.count("s") > _MOSTLY * len(widths):
        return _SCALAR
    if dispatch.kind == "copy":
        return Finding(_BELOW, "It only moves data. In another layout it may not be needed.")
    if dispatch.schedule and not dispatch.tuned:
        return Finding(_BELOW, "It is untuned: tune it. Then try another layout.")
    if dispatch.schedule:
        return Finding(_BELOW, "It is tuned already. Try another layout, or a larger batch.")
    return Finding(
        _BELOW,
        "Neither multiplies nor bandwidth explain its time. Try another layout, and look in its "
        "assembly for gathers, divisions and long chains of sums.",
    )
