"""Sums, extremes, variances, softmax, scans and sorts become `stridewise.fold`."""

import math
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import (
    FLOATS,
    index_type,
    limits,
    maximum,
    position,
    where,
)
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.ops.elementwise.functions import log
from stridewise.passes.ops.folds.op import Folding, wide
from stridewise.passes.ops.folds.problem import SCANS, SPREAD, identity
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.rewriting import Rewriting, Rules, stem
from stridewise.passes.transforms.sorting import SORTS, rewrite_sort
from stridewise.sizes import is_fixed

rules = Rules()


class NormalizeReductions(Rewriting):
    """IREE adds in one chain, in the tensor's own type, and loses a NaN among extremes."""

    rules = rules

    def rules_for(self, compilation: Compilation) -> Rules:
        return Rules(rules | dict.fromkeys(SORTS, partial(rewrite_sort, compilation.backend)))


def _over(op: ir.Operation, x: ir.Value, axes: int | list[int] | None) -> Folding:
    every = range(len(shape_of(x)))
    return Folding(stem(op), shape_of(x), [axes] if isinstance(axes, int) else axes or every)


@rules("sum.dim_IntList", "mean.dim", "prod.dim_int")
def _total(op: ir.Operation, x: ir.Value, axes: Any = None, *_: object) -> None:
    f = _over(op, x, axes)
    total = wide(f.input(x).to(dtype_of(op.result))).apply("prod" if stem(op) == "prod" else "sum")
    f.replace(op.results, (total / f.count if stem(op) == "mean" else total, f.kept))


@rules("sum", "mean", "prod")
def _whole_total(op: ir.Operation, x: ir.Value, *_: object) -> None:
    _total(op, x)


@rules("any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def _truth(op: ir.Operation, x: ir.Value, axes: Any = None, *_: object) -> None:
    f = Folding(stem(op), shape_of(x)) if axes == [] else _over(op, x, axes)
    flags = f.input(x).to("bool").to("int32")
    f.replace(op.results, (flags.apply("max" if stem(op) == "any" else "min") > 0, f.kept))


@rules("amax", "amin", "max", "min", "max.dim", "min.dim", "argmax", "argmin")
def _extreme(op: ir.Operation, x: ir.Value, axes: Any = None, *_: object) -> None:
    """Of equal ones the first counts, and so does the first NaN."""
    if (finds := stem(op).startswith("arg")) and axes is None:
        x, axes = torch_ir.view(x, [math.prod(shape_of(x))]), 0
    f = _over(op, x, axes)
    best = (value := wide(f.input(x))).apply(stem(op)[-3:])
    results = [] if finds else [(best, f.kept)]
    if isinstance(axes, int):
        at = position(axes % len(f.shape), index_type(f.count))
        first = where(value.eq(best) | value.is_nan(), at, limits(at.dtype)[1]).apply("min")
        results.append((first, f.kept))
    f.replace(op.results, *results)


@rules("var.correction", "var_mean.correction")
def _variance(op: ir.Operation, x: ir.Value, axes: Any, correction: float | None, _: bool) -> None:
    f = _over(op, x, axes)
    value, lost = f.input(x), 1 if correction is None else correction
    freedom = (
        max(f.count - lost, 0) if is_fixed(f.count) else maximum(value.like(f.count) - lost, 0)
    )
    f.replace(
        op.results, (value.apply(SPREAD) / freedom, f.kept), (value.apply("sum") / f.count, f.kept)
    )


@rules("_softmax", "_log_softmax")
def _softmax(op: ir.Operation, x: ir.Value, axis: int, _: bool) -> None:
    f = _over(op, x, axis)
    shifted = f.input(x) - f.input(x).apply("max")
    total = (weight := shifted.apply("rough_exp")).apply("sum")
    f.replace(
        op.results,
        (weight * (1 / total) if stem(op) == "softmax" else shifted - log(total), f.shape),
    )


@rules("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_gradient(op: ir.Operation, dy: ir.Value, y: ir.Value, axis: int, _: int) -> None:
    f = _over(op, y, axis)
    given, result = f.input(dy), f.input(y)
    if "log" in stem(op):
        f.replace(op.results, (given - result.apply("rough_exp") * given.apply("sum"), f.shape))
    else:
        f.replace(op.results, (result * (given - (given * result).apply("sum")), f.shape))


@rules("mm", "bmm", "addmm")
def _product(op: ir.Operation, *operands: Any) -> None:
    """Of integers, or over nothing, on which IREE crashes."""
    *addends, a, b = (each for each in operands if isinstance(each, ir.Value))
    *batch, rows, depth = shape_of(a)
    if (dtype_of(a) in FLOATS and 0 not in (*shape_of(a), *shape_of(b))) or any(
        n != 1 for n in operands[3:]
    ):
        return
    f = Folding("product", (*batch, rows, depth, columns := shape_of(b)[-1]), [-2])
    factors = f.input(a, (*batch, rows, depth, 1)), f.input(b, (*batch, 1, depth, columns))
    total = (wide(factors[0]) * wide(factors[1])).apply("sum")
    for addend in addends:
        height, width = (1, 1, *shape_of(addend))[-2:]
        total += wide(f.input(addend, (height, 1, width)))
    f.replace(op.results, (total, f.kept))


@rules("cumsum", "cumprod")
def _scan(op: ir.Operation, x: ir.Value, axis: int, _: object) -> None:
    f = _over(op, x, axis)
    value = wide(f.input(x).to(dtype_of(op.result)))
    scanned = value.apply(stem(op), identity(SCANS[stem(op)], value.dtype))
    f.replace(op.results, (scanned if f.count != 1 else value, f.shape))
