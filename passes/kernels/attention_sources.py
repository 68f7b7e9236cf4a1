"""Lets attention read an operand in place from a larger tensor, such as a fused QKV projection."""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from stridewise.core.spec import TensorSpec
from stridewise.core.targets import Target
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.maps.problem import Map, Strided

T = TypeVar("T", bound=Target)

# Each tensor's last two axes: q counts queries, k keys, and d and v the head dimensions of Q and V.
_AXES = {"query": "qd", "key": "dk", "value": "kv", "mask": "qk", "result": "qv"}
_AXES["seed"] = "qk"


class OperandSource(NamedTuple):
    """The tensor that holds an operand, and the operand's offset and strides within it."""

    whole: TensorSpec
    walk: Strided

    @property
    def strides(self) -> dict[str, int]:
        """The strides of the operand's last two axes, by name."""
        return dict(zip(_AXES[self.whole.name], self.walk.strides[-2:]))


class Sourced(NamedTuple):
    """An attention problem, with the source of each operand and of the result."""

    problem: AttentionProblem
    sources: tuple[OperandSource, ...]

    @classmethod
    def of(cls, given: "AttentionProblem | Sourced") -> "Sourced":
        """Return a problem with each tensor as its own source, unless it has sources already."""
        if isinstance(given, Sourced):
            return given
        specs = *given.operands, given.result
        return cls(
            given, tuple(OperandSource(s, Strided(0, s.strides).within(s.shape)) for s in specs)
        )


class AttentionInPlace(Generator[Any, T]):
    """The base of attention generators whose `lower` takes a `Sourced` problem too."""

    family = AttentionProblem

    def reading_through(self, given: Any, position: int, copy: Map) -> Sourced | None:
        problem, sources = Sourced.of(given)
        if (spec := problem.operands[position]).name == "seed":
            return None
        strided = copy.accesses[0].reshaped(copy.shape, spec.memory_shape)
        if not strided or 1 not in (steps := spec.permutation.inverse()(strided.strides))[-2:]:
            return None
        source = OperandSource(
            replace(copy.operands[0], name=spec.name), Strided(strided.offset, steps)
        )
        return Sourced(problem, (*sources[:position], source, *sources[position + 1 :]))
