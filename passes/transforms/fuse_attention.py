"""Fuse two batched matmuls with a softmax between them into `stridewise.attention`."""

import itertools
import math
from contextlib import suppress

from iree.compiler import ir

from stridewise.core.dtypes import F32
from stridewise.core.permutation import Permutation
from stridewise.core.sizes import is_static
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.attention import AttentionOp
from stridewise.passes.kernels.elementwise.reading import CASTS
from stridewise.passes.signatures.random_math import least_kept
from stridewise.passes.transforms.rewriting import Context, NoMatchError, Rewriting, Rules, require

# With a larger head dimension, the scores cost little.
_MOST_HEAD_DIM = 256
_SCALINGS = {"aten.mul.Scalar": 1, "aten.div.Scalar": -1}
rules = Rules()


class FuseAttention(Rewriting):
    """Matches the decomposition of `scaled_dot_product_attention`, and the same written by hand.

    The ops stay as they are if something else reads the scores or the softmax's result, as a
    backward pass does, or if the backend has no kernel for them.
    """

    rules, is_optional = rules, True


class _Matcher:
    """Steps back from a value through its producers, and collects those ops and their scale."""

    def __init__(self, value: ir.Value) -> None:
        self.value, self.scale = value, 1.0
        self.passed: list[ir.Operation] = []

    def take(self, name: str, operand: int = 0) -> ir.Operation | None:
        if op := torch_ir.producer(self.value, name):
            self.passed.append(op)
            self.value = op.operands[operand]
        return op

    def expect(self, name: str) -> ir.Operation:
        op = self.take(name)
        require(op)
        return op

    def take_cast(self) -> ir.Operation | None:
        """Step over a cast from one float dtype to another, and return it if there is one."""
        op = torch_ir.producer(self.value, *CASTS)
        floats = op and torch_ir.holds_floats(op.operands[0]) and torch_ir.holds_floats(op.result)
        return self.take(torch_ir.name_of(op)) if op and floats else None

    def take_dropout(self) -> tuple[list[ir.Value], float | None]:
        """Step over dropout if it is there, and return its seed in a list, and its chance."""
        if not (scaling := self.take("aten.mul.Scalar")):
            return [], None
        mask = _Matcher(self.expect("aten.mul.Tensor").operands[1])
        least = torch_ir.constant_of(mask.expect("aten.ge.Scalar").operands[1])
        seed, _, draw = (bits := mask.expect("stridewise.random_bits")).operands
        require((scale := torch_ir.constant_of(scaling.operands[1])) > 1)
        require(least == least_kept(chance := 1 - 1 / scale) and not torch_ir.constant_of(draw))
        require(torch_ir.shape_of(bits.result) == torch_ir.shape_of(self.value))
        return [seed], chance

    def take_repeated_heads(self, batch: tuple[int, ...]) -> bool:
        """Step over the unsqueeze and expand that repeat shared heads, if they are there."""
        trial, shape = _Matcher(self.value), torch_ir.shape_of(self.value)
        if len(batch) != 2 or (shape[0], math.prod(shape[1:3]), len(shape)) != (*batch, 5):
            return False
        if trial.take("aten.expand"):
            while (op := torch_ir.producer(trial.value, "aten.slice.Tensor")) and (
                torch_ir.same_type(op.operands[0], op.result)
            ):
                trial.take("aten.slice.Tensor")
            unexpanded = torch_ir.shape_of(trial.value)
            if trial.take("aten.unsqueeze") and unexpanded == (*shape[:2], 1, *shape[3:]):
                self.value = torch_ir.view(trial.value, (*shape[:2], *shape[3:]))
                return True
        return False

    def skip(self, *, scalings: bool) -> None:
        """Step over aliases, views that only regroup the batch axes, and optionally scalings."""
        while not isinstance(self.value.owner, ir.Block):
            op = self.value.owner.operation
            name = torch_ir.name_of(op)
            if scalings and name in _SCALINGS and (factor := torch_ir.constant_of(op.operands[1])):
                require(is_static(factor) and torch_ir.same_type(op.operands[0], op.result))
                self.scale *= factor ** _SCALINGS[name]
            elif not _keeps_matrices(op):
                return
            self.take(name)


def _keeps_matrices(op: ir.Operation) -> bool:
    if order := torch_ir.reordering(op):
        return order == Permutation.identity(len(order))
    return (
        torch_ir.name_of(op) == "aten.view"
        and torch_ir.is_tensor(op.operands[0])
        and torch_ir.shape_of(op.operands[0])[-2:] == torch_ir.shape_of(op.result)[-2:]
    )


@rules("bmm", context=True)
def _rewrite(context: Context, second: ir.Operation, *_: object) -> None:
    require(all(map(torch_ir.holds_floats, (*second.operands, second.result))))
    chain = _Matcher(second.operands[0])
    chain.skip(scalings=False)
    seeds, dropout = chain.take_dropout()
    chain.take_cast()
    zeroing = chain.take("aten.where.self", operand=2)
    softmax = chain.expect("aten._softmax")
    shape = torch_ir.shape_of(softmax.result)
    require(torch_ir.constant_of(softmax.operands[1]) in (-1, len(shape) - 1))
    if zeroing:
        chain.passed += _ops_that_zero_empty_rows(zeroing, chain.value)
    masks = []
    chain.take_cast()
    if added := chain.take("aten.add.Tensor"):
        require(torch_ir.constant_of(added.operands[2]) == 1)
        require(torch_ir.same_type(added.operands[0], added.result))
        masks = [added.operands[1]]
    chain.skip(scalings=True)
    first = chain.expect("aten.bmm")
    within = {second, *chain.passed}
    require(all(use.owner.operation in within for op in chain.passed for use in op.result.uses))

    tensors = (*first.operands, second.operands[1], *masks)
    require(all(map(torch_ir.holds_floats, tensors)))
    batch, queries = shape[:-2], shape[-2]
    dims = torch_ir.shape_of(tensors[0])[-1], torch_ir.shape_of(second.result)[-1]
    require(batch and is_static(*dims) and max(dims) <= _MOST_HEAD_DIM)
    # A pair of views that cancel would keep the result's layout from being chosen freely.
    regrouped = torch_ir.only_user(second.result, "aten.view")
    whole = regrouped and torch_ir.shape_of(regrouped.result) == (*batch, queries, dims[1])
    last = regrouped if regrouped and whole else second
    narrowing = torch_ir.only_user(last.result, *CASTS)

    # torch widens f16 and bf16, and repeats shared heads. Try first to match without those copies.
    for end, plain in itertools.product(filter(None, (narrowing, last)), (False, True)):
        narrow = end is narrowing
        sources = [_source(t, batch, n, narrow, not plain) for n, t in enumerate(tensors[:3])]
        operands = [value for value, _ in sources]
        if torch_ir.shape_of(operands[1])[:-2] != torch_ir.shape_of(operands[2])[:-2]:
            continue
        if {torch_ir.dtype_of(value) for value in operands} != {torch_ir.dtype_of(end.result)}:
            continue
        causal = not plain and any(_is_causal(mask, shape) for mask in masks)
        operands += [torch_ir.with_rank(mask, len(shape)) for mask in masks if not causal]
        operands += [torch_ir.with_rank(seed, len(shape)) for seed in seeds]
        fused = AttentionOp(
            operands=tuple(operands),
            layouts=(Permutation.identity(len(shape)),) * (len(operands) + 1),
            shape=(*batch, queries, dims[1]),
            scale=chain.scale * math.prod(scale for _, scale in sources),
            safe=int(zeroing is not None),
            causal=int(causal),
            dropout=dropout,
        )
        if any(context.compilation.backend.serving(fused.problem())):
            result = torch_ir.view(fused.emit(), torch_ir.shape_of(end.result))
            end.result.replace_all_uses_with(result)
            return


def _source(
    value: ir.Value, batch: tuple[int, ...], number: int, narrow: bool, shared: bool
) -> tuple[ir.Value, float]:
    """Trace the query (`number` 0), key (1) or value (2) back, and return it with its scale.

    With `narrow` it steps over a cast to f32, and with `shared` over the repeating of heads.
    """
    chain = _Matcher(value)
    chain.skip(scalings=number < 2)
    transposed = False
    if number == 1 and (narrow or shared) and not isinstance(chain.value.owner, ir.Block):
        order = torch_ir.reordering(op := chain.value.owner.operation)
        if order and order.axes == (*range(len(order) - 2), len(order) - 1, len(order) - 2):
            transposed = bool(chain.take(torch_ir.name_of(op)))
            chain.skip(scalings=False)
    grouped = False
    # The cast may come before or after the heads are repeated.
    for _ in range(2):
        if narrow and torch_ir.dtype_of(chain.value) == F32 and chain.take_cast() and not grouped:
            chain.skip(scalings=False)
        grouped = grouped or (shared and number > 0 and chain.take_repeated_heads(batch))
    sizes = torch_ir.shape_of(chain.value)
    found = chain.value if grouped else torch_ir.view(chain.value, (*batch, *sizes[-2:]))
    swap = Permutation((*range(len(batch)), len(batch) + 1, len(batch)))
    return torch_ir.permute(found, swap) if transposed else found, chain.scale


def _is_causal(mask: ir.Value, scores: tuple[int, ...]) -> bool:
    """Return whether `mask` is the causal one that `frontend/attention.py` writes."""
    with suppress(NoMatchError, torch_ir.NotConstantError):
        keys, seen, hidden = map(_Matcher, _Matcher(mask).expect("aten.where.self").operands)
        queries = _Matcher(keys.expect("aten.le.Tensor").operands[1])
        column = queries.expect("aten.view")
        ranges = (each.expect("aten.arange.start_step").operands for each in (queries, keys))
        found = [[torch_ir.constant_of(v) for v in list(operands)[:3]] for operands in ranges]
        fills = [each.expect("aten.full").operands[1] for each in (seen, hidden)]
        return (
            found == [[0, size, 1] for size in scores[-2:]]
            and torch_ir.shape_of(column.result) == (scores[-2], 1)
            and list(map(torch_ir.constant_of, fills)) == [0, -math.inf]
        )
    return False


def _ops_that_zero_empty_rows(zeroing: ir.Operation, scores: ir.Value) -> list[ir.Operation]:
    """Match torch's where(all(scores == -inf), 0, weights), and return the ops that feed it."""
    empty, zeros = _Matcher(zeroing.operands[0]), _Matcher(zeroing.operands[1])
    along = empty.expect("aten.all.dim")
    equal = empty.expect("aten.eq.Scalar")
    filled = zeros.expect("aten.full_like")
    settings = (*list(along.operands)[1:], equal.operands[1], filled.operands[1])
    axis, *others = map(torch_ir.constant_of, settings)
    require(axis in (-1, len(torch_ir.shape_of(scores)) - 1) and others == [True, -math.inf, 0])
    require(empty.value == scores and torch_ir.same_type(zeroing.result, scores))
    return [*empty.passed, *zeros.passed]
