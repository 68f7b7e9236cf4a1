"""The constants and run-time parameters that the probe kernels and their caller share.

A *probe* is a microbenchmark that measures one limit of a device, such as its FMA rate or its
memory bandwidth. A *turn* is one iteration of its main loop. Needs neither torch nor IREE.
"""

from typing import Generic, NamedTuple, TypeVar

from stridewise.core.targets import CpuTarget, Target

T = TypeVar("T")

FMA, READ, COPY, CHASE, SHARED, MATRIX, DOT = (
    f"probe_{name}" for name in ("fma", "read", "copy", "chase", "shared", "matrix", "dot")
)

GPU_THREADS = 128
# One stream of reads does not keep enough misses in flight to reach main memory's rate.
CPU_STREAMS = 4
SHARED_ELEMENTS = 2048
LINKS_PER_ITERATION = 32
_SMALLEST_BYTES = 4096
# This is several times the last-level cache of all but the very largest processors.
_LARGEST_BYTES = 2**29


class ProbePlan(NamedTuple, Generic[T]):
    """The parameters of one run of a probe: its iterations, and how it steps through memory.

    Positions count elements, but a GPU's reads count vectors of four.
    """

    turns: T
    mask: T
    stride: T
    # Where a pointer chase begins, or how far apart a CPU's streams of reads are.
    start: T


def largest_bytes(target: Target) -> int:
    """Return the size of the largest buffer that a probe uses, which is a power of two."""
    limit = target.buffer_bytes
    return min(1 << (limit.bit_length() - 1), _LARGEST_BYTES) if limit else _LARGEST_BYTES


def reading_of(target: Target) -> tuple[int, int, bool]:
    """Return how the read probe splits its work on a target.

    That is the elements that a workgroup reads in one iteration, the number of workgroups, and
    whether each reads a region of its own.
    """
    if isinstance(target, CpuTarget):
        return 16 * target.lanes, target.cores, True
    # The count of workgroups is odd, so that each of them eventually visits every chunk.
    return 16 * GPU_THREADS, 16 * target.processors + 1, False


def read_plans(target: Target) -> list[tuple[int, ProbePlan[int]]]:
    """Return doubling working-set sizes, in bytes, each with the plan that reads it once."""
    plans = []
    chunk, count, apart = reading_of(target)
    for elements in (2**shift for shift in range(30)):
        if apart:
            size, stream = 4 * elements * count, elements // CPU_STREAMS
            plan = ProbePlan(elements // chunk, stream - 1, chunk // CPU_STREAMS, stream)
        else:
            size, vectors = 4 * elements, elements // 4
            plan = ProbePlan(-(-elements // chunk // count), vectors - 1, count * chunk // 4, 0)
        if elements >= chunk and _SMALLEST_BYTES <= size <= largest_bytes(target):
            plans.append((size, plan))
    return plans
