"""softmax(scale * query @ key + mask) @ value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import F32
from stridewise.core.permutation import Permutation
from stridewise.core.sizes import dimensions, is_static
from stridewise.core.spec import TensorSpec
from stridewise.passes.ir.torch_ir import TensorType, dtype_of, shape_of, type_of
from stridewise.passes.kernels.op import FixedOrderOp, KernelOp
from stridewise.passes.kernels.verifying import expect_broadcast, expect_equal
from stridewise.passes.signatures.attention_math import TOKENS_FIRST

MOST_GRADIENT_DEPTH = 128


@dataclass(frozen=True)
class AttentionProblem:
    """The operands are query, key, value and perhaps a mask, which is broadcast.

    With `safe`, a query whose scores are all minus infinity gets zeros, and otherwise NaN. With
    `causal`, a query sees no key of a higher number than its own.
    """

    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    scale: float
    safe: bool
    causal: bool = False

    @property
    def group(self) -> int:
        """The heads of queries that share one of keys and values."""
        return self.batch[-1] // self.operands[1].shape[-3]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.result.shape[:-2]

    @property
    def sizes(self) -> dict[str, int]:
        query, _, value, *_ = self.operands
        return dict(zip("qdkv", (*query.shape[-2:], *value.shape[-2:])))

    @property
    def dispatch(self) -> Dispatch:
        return self.step("attention", (*self.operands, self.result), "dv")

    def verify(self) -> None:
        """Raise `InvalidOpError` unless the shapes fit together."""
        (query, key, value, *masks), batch = self.operands, self.batch
        q, d, k, v = self.sizes.values()
        shared = *batch[:-1], batch[-1] // self.group
        expect_equal([shared[-1] * self.group], batch[-1:], "the heads of the queries")
        shapes = (*batch, q, d), (*shared, d, k), (*shared, k, v), (*batch, q, v)
        for spec, shape in zip((query, key, value, self.result), shapes):
            expect_equal(spec.shape, shape, f"the shape of the {spec.name}")
        for mask in masks:
            expect_broadcast(mask.shape, (*batch, q, k))

    def step(
        self, name: str, specs: Sequence[TensorSpec], depths: str, written: int = 1
    ) -> Dispatch:
        """A launch with a product for each of `depths`. Hidden scores are not among its least."""
        heads, sizes = math.prod(self.batch), self.sizes
        each, pairs = 2 * heads * sum(sizes[axis] for axis in depths), sizes["q"] * sizes["k"]
        counted = self.causal and is_static(pairs)
        seen = sum(min(n + 1, sizes["k"]) for n in range(sizes["q"])) if counted else None
        name += f"_{dimensions((heads, sizes['q'], sizes['k'], sizes['d']))}"
        facts = {"flops": each * pairs, "least_flops": seen and each * seen, "written": written}
        return Dispatch.over(name, "compute", specs, **facts)


@dataclass(frozen=True)
class AttentionGradients:
    """`operands` are query, key, value, the result's gradient, a shift and perhaps a mask.

    The shift is the sum of the result times its gradient, for each query.
    """

    forward: AttentionProblem
    operands: tuple[TensorSpec, ...]

    @property
    def dispatches(self) -> tuple[Dispatch, Dispatch]:
        query, *others = (replace(s, name=f"{s.name} gradient") for s in self.operands[:3])
        found = TensorSpec("statistics", (*query.shape[:-1], 2), F32, (0, 1, 2, 3))
        return (
            self.forward.step("attention_dq", (*self.operands, query, found), "ddvd", 2),
            self.forward.step("attention_dkv", (*self.operands, found, *others), "dvvd", 2),
        )


@dataclass(frozen=True, kw_only=True)
class AttentionOp(KernelOp):
    """The key is logically transposed, as the first product takes it."""

    name = "stridewise.attention"

    scale: float
    safe: int
    causal: int = 0

    def problem(self) -> AttentionProblem:
        names = ("query", "key", "value", "mask")[: len(self.operands)]
        *operands, result = self.specs(*names, "result")
        return AttentionProblem(
            tuple(operands), result, self.scale, bool(self.safe), bool(self.causal)
        )

    def verify(self) -> None:
        super().verify()
        self.problem().verify()


@dataclass(frozen=True, kw_only=True)
class AttentionGradientsOp(FixedOrderOp):
    """Its tensors are typed in the order `TOKENS_FIRST`, but for the mask."""

    name = "stridewise.attention_gradients"

    scale: float
    causal: int

    def result_types(self) -> list[TensorType]:
        return list(map(type_of, self.operands[:3]))

    def verify(self) -> None:
        (problem := self.problem()).forward.verify()
        wanted = *problem.forward.result.shape[:-1], 1
        expect_equal(problem.operands[4].shape, wanted, "the shape of delta")

    def problem(self) -> AttentionGradients:
        orders = dict.fromkeys(("query", "key", "value", "gradient", "shift"), TOKENS_FIRST)
        orders |= {"key": Permutation((0, 3, 1, 2)), "mask": Permutation.identity(4)}
        specs = tuple(
            TensorSpec(name, order.inverse()(shape_of(value)), dtype_of(value), order.axes)
            for (name, order), value in zip(orders.items(), self.operands)
        )
        forward = AttentionProblem(
            (*specs[:3], *specs[5:]), specs[3], self.scale, True, bool(self.causal)
        )
        return AttentionGradients(forward, specs)
