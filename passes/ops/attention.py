"""softmax(scale * query @ key + mask) @ value."""

import math
from dataclasses import dataclass

from stridewise.passes.artifact import Dispatch
from stridewise.passes.ops.base import KernelOp
from stridewise.passes.signatures.spec import TensorSpec


@dataclass(frozen=True)
class AttentionProblem:
    """The operands are query, key, value and perhaps a mask, which is broadcast.

    With `safe`, a query whose scores are all minus infinity gets zeros, and otherwise NaN.
    """

    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    scale: float
    safe: bool

    @property
    def batch(self) -> tuple[int, ...]:
        return self.result.shape[:-2]

    @property
    def sizes(self) -> dict[str, int]:
        query, _, value, *_ = self.operands
        return dict(zip("qdkv", (*query.shape[-2:], *value.shape[-2:])))

    @property
    def dispatch(self) -> Dispatch:
        heads, (queries, depth, keys, values) = math.prod(self.batch), self.sizes.values()
        name = f"attention_{heads}x{queries}x{keys}x{depth}"
        flops = 2 * heads * queries * keys * (depth + values)
        return Dispatch.over(name, "compute", (*self.operands, self.result), flops=flops)


@dataclass(frozen=True, kw_only=True)
class AttentionOp(KernelOp):
    """The key is logically transposed, as the first product takes it."""

    name = "stridewise.attention"

    scale: float
    safe: int

    def problem(self) -> AttentionProblem:
        names = ("query", "key", "value", "mask")[: len(self.operands)]
        *operands, result = self.specs(*names, "result")
        return AttentionProblem(tuple(operands), result, self.scale, bool(self.safe))
