"""Finds which tiles of attention an additive mask hides, and which it leaves as they are.

Models pass masks that mean no more than "causal" or "padded". One reduction finds the span of keys
that each query sees. A second finds, for each workgroup, the *reach* of other positions that it has
to visit, and among those a *clear* range in which the mask is 0 and need not be read.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir

from stridewise.core.artifact import Options
from stridewise.core.dtypes import I32
from stridewise.core.spec import TensorSpec, dense
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.ir.terms import Term, constant, minimum, operand, position, where
from stridewise.passes.kernels.attention import AttentionProblem
from stridewise.passes.kernels.reduction.problem import Reduction
from stridewise.passes.targets.gpu.reduction import GpuReductions

RANGES = ("first seen", "beyond seen", "first clear", "beyond clear")
# Beside any larger entry of its row, one that is this low gets no weight.
_HIDING = -1e30


def mask_ranges(
    library: KernelLibrary, problem: AttentionProblem, mask: ir.Value, rows: int, owns_keys: bool
) -> dict[TensorSpec, ir.Value]:
    """Return a tensor for each of `RANGES`, with an element for each `rows` own positions.

    Layers that have the same mask share these launches.
    """
    assert isinstance(library.target, GpuTarget)
    (spec,), sizes = problem.masks, problem.sizes
    reductions = GpuReductions(library.target, Options())
    key = torch_ir.without_views(mask.owner.operands[0]), spec, problem.causal
    by_query = _spans(spec, problem.causal)
    spans = library.once(key, lambda: reductions.lower(library, by_query, None, [mask]))
    reduction = (_for_keys if owns_keys else _for_queries)(spec, by_query.results, sizes, rows)
    found = library.once(
        (*key, reduction), lambda: reductions.lower(library, reduction, None, spans)
    )
    order = spec.permutation.inverse()
    specs = (replace(s, shape=order(s.shape), order=spec.order) for s in reduction.results)
    return dict(zip(specs, found))


def _spans(mask: TensorSpec, is_causal: bool) -> Reduction:
    """Return the first and the end of the keys that a query sees, and whether all those are 0."""
    shape, keys = mask.memory_shape, constant(mask.shape[-1], I32)
    value, at = operand(0, mask.dtype).widened(), position(axis := mask.order.index(len(shape) - 1))
    # A causal mask may hide all the larger entries of a row.
    is_hidden = value.eq(-math.inf) if is_causal else value <= _HIDING
    first, beyond = (
        where(is_hidden, keys, at).apply("min"),
        where(is_hidden, 0, at + 1).apply("max"),
    )
    is_clear = value.eq(0).to(I32).apply("sum").eq(beyond - first)
    # A row with only very low entries gives them all some weight.
    is_even = beyond.eq(0) & (value.ne(-math.inf).to(I32).apply("max") > 0)
    terms = where(is_even, 0, first), where(is_even, keys, beyond), is_clear.to(I32)
    spans = tuple(size if n == axis else 1 for n, size in enumerate(shape))
    kept = tuple(1 if n == axis else size for n, size in enumerate(shape))
    results = tuple(dense(name, kept, I32) for name in ("first", "beyond", "is clear"))
    return Reduction(
        "mask_spans", shape, spans, (dense("mask", shape, mask.dtype),), results, terms
    )


def _for_queries(
    mask: TensorSpec, spans: tuple[TensorSpec, ...], sizes: dict[str, int], rows: int
) -> Reduction:
    first, beyond, is_clear = (operand(n, I32) for n in range(3))
    terms = first.apply("min"), beyond.apply("max"), first.apply("max")
    together = rows if mask.shape[-2] != 1 else 1
    return _ranges(mask, spans, 1, together, (*terms, (beyond * is_clear).apply("min")))


def _for_keys(
    mask: TensorSpec, spans: tuple[TensorSpec, ...], sizes: dict[str, int], rows: int
) -> Reduction:
    first, beyond, is_clear = (operand(n, I32) for n in range(3))
    query, tile = (position(mask.order.index(len(mask.shape) - n)) for n in (2, 1))
    queries = constant(sizes["q"], I32)
    after = query + 1 if mask.shape[-2] != 1 else queries
    top, bottom = tile * rows, minimum((tile + 1) * rows, sizes["k"])
    sees, covers = (first < bottom) & (beyond > top), (first <= top) & (beyond >= bottom)
    terms = (
        where(sees, query, queries).apply("min"),
        where(sees, after, 0).apply("max"),
        where(covers & is_clear.ne(0), 0, after).apply("max"),
        queries,
    )
    return _ranges(mask, spans, ceil_div(sizes["k"], rows), mask.shape[-2], terms)


def _ranges(
    mask: TensorSpec,
    spans: tuple[TensorSpec, ...],
    tiles: int,
    together: int,
    terms: Sequence[Term],
) -> Reduction:
    """Return a reduction over `together` queries at a time, for each of `tiles` tiles of keys."""
    *batch, queries, _ = mask.shape
    sizes = (*batch, queries, tiles), (*[1] * len(batch), together, 1)
    kept = mask.permutation((*batch, ceil_div(queries, together), tiles))
    shape, group = map(mask.permutation, sizes)
    results = tuple(dense(name, kept, I32) for name in RANGES)
    return Reduction("mask_ranges", shape, group, spans, results, tuple(terms))
