"""Counts the flops and bytes that no GEMM kernel can avoid, which is what a roofline needs."""

import math

from stridewise.passes.kernels.gemm.nest import nest_of, tap_axis
from stridewise.passes.kernels.gemm.problem import ConvProblem, GemmProblem, Window


def least_flops(problem: GemmProblem, winograd: int) -> int:
    """Return the flops that a GEMM needs with this Winograd tile size, which is 0 for none.

    Multiplications by padding are left out, and so are Winograd's transforms.
    """
    if not isinstance(problem, ConvProblem):
        return problem.flops
    nest = nest_of(problem).with_winograd(winograd)
    saved = nest.points / math.prod(winograd * nest.extents[tap_axis(a)] for a in nest.transformed)
    inside = (_products_inside(w) / w.features / w.taps for w in problem.windows)
    return round(problem.flops * saved * math.prod(inside))


def least_bytes(problem: GemmProblem) -> int:
    """Return the bytes that a GEMM has to read and write.

    A stride larger than the filter leaves part of the image unread.
    """
    total = sum(spec.nbytes for spec in (*problem.operands, problem.result))
    if not isinstance(problem, ConvProblem) or problem.computes == "image":
        return total
    read = math.prod(min(w.features * w.taps / w.image, 1) for w in problem.windows)
    return total - round(problem.image.nbytes * (1 - read))


def _products_inside(window: Window) -> int:
    count = 0
    for tap in range(window.taps):
        offset = window.position(0, tap)
        first = max(-(offset // window.stride), 0)
        last = min((window.image - 1 - offset) // window.stride, window.features - 1)
        count += max(last - first + 1, 0)
    return count
