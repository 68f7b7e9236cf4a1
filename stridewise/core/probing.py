"""What the probe kernels and their caller agree on. Needs neither torch nor IREE."""

from typing import Generic, NamedTuple, TypeVar

from stridewise.core.targets import CpuTarget, Target

T = TypeVar("T")

FMA, READ, COPY, CHASE, SHARED, MATRIX = (
    f"probe_{name}" for name in ("fma", "read", "copy", "chase", "shared", "matrix")
)

GPU_THREADS = 128
# One stream of reads does not keep enough misses in flight to reach main memory's rate.
CPU_STREAMS = 4
SHARED_ELEMENTS = 2048
LINKS_IN_A_TURN = 32
_SMALLEST_BYTES = 4096
# Several times the last cache of all but the very largest processors.
_LARGEST_BYTES = 2**29


class ProbePlan(NamedTuple, Generic[T]):
    """Positions count elements, but a GPU's reads count vectors of four."""

    turns: T
    mask: T
    stride: T
    # Where a chase begins, or how far apart a CPU's streams of reads are.
    start: T


def largest_bytes(target: Target) -> int:
    limit = target.buffer_bytes
    return min(1 << (limit.bit_length() - 1), _LARGEST_BYTES) if limit else _LARGEST_BYTES


def reading_of(target: Target) -> tuple[int, int, bool]:
    """The elements a workgroup reads in a turn, the workgroups, and whether they keep apart."""
    if isinstance(target, CpuTarget):
        return 16 * target.lanes, target.cores, True
    # An odd number, so that each of them visits every chunk in time.
    return 16 * GPU_THREADS, 16 * target.processors + 1, False


def read_plans(target: Target) -> list[tuple[int, ProbePlan[int]]]:
    """Working sets that double, in bytes, each with the plan that covers it once."""
    plans = []
    chunk, count, apart = reading_of(target)
    for elements in (2**shift for shift in range(30)):
        if apart:
            size, stream = 4 * elements * count, elements // CPU_STREAMS
            plan = ProbePlan(elements // chunk, stream - 1, chunk // CPU_STREAMS, stream)
        else:
            size = 4 * elements
            plan = ProbePlan(
                -(-elements // chunk // count), elements // 4 - 1, count * chunk // 4, 0
            )
        if elements >= chunk and _SMALLEST_BYTES <= size <= largest_bytes(target):
            plans.append((size, plan))
    return plans
