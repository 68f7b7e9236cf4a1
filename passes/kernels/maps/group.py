"""Maps that share one launch.

A *run* is maps on one grid that share a loop, in which each element goes through them in order. So
one may read what another has written at the same place, and a tensor that several read comes from
memory once. The runs of a group are independent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from stridewise.core.artifact import Dispatch
from stridewise.core.spec import TensorSpec
from stridewise.passes.kernels.maps.problem import Map


class Bound(NamedTuple):
    """A map, and which of the launch's tensors its operands and then its result are."""

    problem: Map
    slots: tuple[int, ...]


@dataclass(frozen=True)
class MapGroup:
    """The runs of one launch. The tensors that they write come last among `tensors`."""

    runs: tuple[tuple[Bound, ...], ...]

    @classmethod
    def of(cls, problem: Map) -> Self:
        """Return the group of one map."""
        return cls(((Bound(problem, tuple(range(len(problem.operands) + 1))),),))

    @property
    def maps(self) -> list[Bound]:
        """The maps of all the runs."""
        return [each for run in self.runs for each in run]

    @property
    def tensors(self) -> list[TensorSpec]:
        """The launch's tensors."""
        specs = {
            slot: spec
            for problem, slots in reversed(self.maps)
            for slot, spec in zip(slots, (*problem.operands, problem.result))
        }
        return [specs[slot] for slot in sorted(specs)]

    @property
    def dispatch(self) -> Dispatch:
        """The name, tensors, flops and bytes of the launch."""
        each = [problem.dispatch for problem, _ in self.maps]
        if len(each) == 1:
            return each[0]
        first = min(each, key=lambda dispatch: dispatch.kind == "copy")
        return replace(
            first,
            name=f"{first.name}_and_{len(each) - 1}",
            flops=sum(dispatch.flops or 0 for dispatch in each),
            bytes=sum(sum(_moved(run)) for run in self.runs),
            operands=tuple(self.tensors),
            written=len(each),
        )


def _moved(run: Sequence[Bound]) -> Iterator[int]:
    """Yield the bytes of each access to memory, but for reads of what the run already holds."""
    held: set[int] = set()
    for problem, slots in run:
        *read, written = problem.bytes_moved
        yield from (count for slot, count in zip(slots, read) if slot not in held)
        yield written
        held.update(slots)
