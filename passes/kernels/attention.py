"""The ops and problems of fused attention and its backward pass.

The forward pass is S = scale * Q K^T + mask, P = softmax(S) and O = P V. The backward pass computes
P again, and with delta = rowsum(dO * O) it is

    dV = P^T dO,  dP = dO V^T,  dS = P * (dP - delta),  dQ = scale * dS K,  dK = scale * dS^T Q.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import DType
from stridewise.core.permutation import Permutation
from stridewise.core.sizes import dimensions, is_static
from stridewise.core.spec import TensorSpec, dense
from stridewise.passes.ir.torch_ir import TensorType, dtype_of, shape_of, type_of
from stridewise.passes.kernels.op import FixedOrderOp, KernelOp
from stridewise.passes.kernels.verifying import expect_broadcast, expect_equal
from stridewise.passes.signatures.attention_math import TOKENS_FIRST

# The largest head dimension that the backward kernels take.
MOST_GRADIENT_HEAD_DIM = 128


@dataclass(frozen=True)
class AttentionProblem:
    """A forward pass of attention on query, key, value and an optional mask, which is broadcast.

    With `safe`, a query whose scores are all minus infinity gets zeros, and otherwise NaN. With
    `causal`, a query sees no key at a later position than its own. With `dropout`, the last
    operand is its seed.
    """

    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    scale: float
    safe: bool
    causal: bool = False
    dropout: float = 0

    @property
    def masks(self) -> list[TensorSpec]:
        """The mask, if there is one."""
        return [spec for spec in self.operands if spec.name == "mask"]

    @property
    def group(self) -> int:
        """The number of query heads that share one head of keys and values."""
        return self.batch[-1] // self.operands[1].shape[-3]

    @property
    def batch(self) -> tuple[int, ...]:
        """The result's leading axes, of which the last counts the query heads."""
        return self.result.shape[:-2]

    @property
    def sizes(self) -> dict[str, int]:
        """The number of queries (q) and keys (k), and the head dimensions of Q (d) and V (v)."""
        query, _, value, *_ = self.operands
        return dict(zip("qdkv", (*query.shape[-2:], *value.shape[-2:])))

    @property
    def dispatch(self) -> Dispatch:
        """The name, tensors and flops of the forward launch."""
        return self.describe("attention", (*self.operands, self.result), "dv")

    def verify(self) -> None:
        """Raise `InvalidOpError` unless the shapes fit together."""
        (query, key, value, *_), batch = self.operands, self.batch
        q, d, k, v = self.sizes.values()
        shared = *batch[:-1], batch[-1] // self.group
        expect_equal([shared[-1] * self.group], batch[-1:], "the heads of the queries")
        shapes = (*batch, q, d), (*shared, d, k), (*shared, k, v), (*batch, q, v)
        for spec, shape in zip((query, key, value, self.result), shapes):
            expect_equal(spec.shape, shape, f"the shape of the {spec.name}")
        for mask in self.masks:
            expect_broadcast(mask.shape, (*batch, q, k))

    def describe(
        self, name: str, specs: Sequence[TensorSpec], gemms: str, written: int = 1
    ) -> Dispatch:
        """Describe a launch that runs one GEMM for each letter of `gemms`.

        A letter names that GEMM's head dimension, as in `sizes`. The last `written` of `specs` are
        results. Scores that a causal mask hides do not count towards the least flops.
        """
        heads, sizes = math.prod(self.batch), self.sizes
        each, pairs = 2 * heads * sum(sizes[axis] for axis in gemms), sizes["q"] * sizes["k"]
        counted = self.causal and is_static(pairs)
        seen = sum(min(n + 1, sizes["k"]) for n in range(sizes["q"])) if counted else None
        name += f"_{dimensions((heads, sizes['q'], sizes['k'], sizes['d']))}"
        facts = {"flops": each * pairs, "least_flops": seen and each * seen, "written": written}
        return Dispatch.over(name, "compute", specs, **facts)


@dataclass(frozen=True)
class AttentionGradients:
    """A backward pass of attention on query, key, value, dO, delta and an optional mask.

    For each query, delta is the sum of the forward result times its gradient dO.
    """

    forward: AttentionProblem
    operands: tuple[TensorSpec, ...]

    @classmethod
    def of_heads(cls, qk_dim: int, v_dim: int, dtype: DType) -> Self:
        """Return a problem with such heads and a mask, to ask a backend whether it has kernels."""
        shapes = {"query": (1, qk_dim), "key": (qk_dim, 1), "value": (1, v_dim), "mask": (1, 1)}
        specs = tuple(dense(name, (1, 1, *shape), dtype) for name, shape in shapes.items())
        return cls(AttentionProblem(specs, specs[2], 1, True), specs)

    @property
    def results(self) -> list[TensorSpec]:
        """dQ, dK and dV."""
        return [replace(spec, name=f"{spec.name} gradient") for spec in self.operands[:3]]


@dataclass(frozen=True, kw_only=True)
class AttentionOp(KernelOp):
    """Fused attention in the IR. The key is logically transposed, as the first matmul takes it."""

    name = "stridewise.attention"

    scale: float
    safe: int
    causal: int = 0
    dropout: float | None = None

    def problem(self) -> AttentionProblem:
        optional = _optional(len(self.operands) - 3, self.dropout)
        *operands, result = self.specs("query", "key", "value", *optional, "result")
        settings = self.scale, bool(self.safe), bool(self.causal), self.dropout or 0
        return AttentionProblem(tuple(operands), result, *settings)

    def verify(self) -> None:
        super().verify()
        self.problem().verify()


@dataclass(frozen=True, kw_only=True)
class AttentionGradientsOp(FixedOrderOp):
    """Attention's backward pass in the IR. All tensors but the mask are in `TOKENS_FIRST` order."""

    name = "stridewise.attention_gradients"

    scale: float
    causal: int
    dropout: float = 0.0

    def result_types(self) -> list[TensorType]:
        return list(map(type_of, self.operands[:3]))

    def verify(self) -> None:
        (problem := self.problem()).forward.verify()
        wanted = *problem.forward.result.shape[:-1], 1
        expect_equal(problem.operands[4].shape, wanted, "the shape of delta")

    def problem(self) -> AttentionGradients:
        orders = dict.fromkeys(("query", "key", "value", "gradient", "delta"), TOKENS_FIRST)
        orders["key"] = Permutation((0, 3, 1, 2))
        optional = _optional(len(self.operands) - len(orders), self.dropout)
        orders |= dict.fromkeys(optional, Permutation.identity(4))
        specs = tuple(
            TensorSpec(name, order.inverse()(shape_of(value)), dtype_of(value), order.axes)
            for (name, order), value in zip(orders.items(), self.operands)
        )
        inputs = *specs[:3], *specs[5:]
        settings = self.scale, True, bool(self.causal), self.dropout
        return AttentionGradients(AttentionProblem(inputs, specs[3], *settings), specs)


def _optional(count: int, dropout: float | None) -> list[str]:
    """Return the names of the `count` operands that come after the required ones."""
    return ["mask"] * (count - bool(dropout)) + ["seed"] * bool(dropout)
