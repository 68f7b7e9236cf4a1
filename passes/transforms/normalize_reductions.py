"""Rewrite sums, extremes, variances, softmax, scans and sorts as `stridewise.fold`."""

import math
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import BOOL, I32
from stridewise.core.sizes import is_static
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import index_type, maximum, position, where
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.kernels.elementwise.functions import log
from stridewise.passes.kernels.reduction.op import Reducing, wide
from stridewise.passes.kernels.reduction.problem import M2, SCANS, identity
from stridewise.passes.transforms import slow_gemms, sorting
from stridewise.passes.transforms.rewriting import Rewriting, Rules, stem

rules = Rules(sorting.rules | slow_gemms.rules)


class NormalizeReductions(Rewriting):
    """Rewrites torch's reductions, sorts, and the GEMMs that no GEMM kernel takes.

    IREE's own lowering adds in one chain, in the tensor's dtype, and loses a NaN in a max or min.
    """

    rules = rules


def _over(op: ir.Operation, x: ir.Value, axes: int | list[int] | None) -> Reducing:
    every = range(len(shape_of(x)))
    return Reducing(stem(op), shape_of(x), [axes] if isinstance(axes, int) else axes or every)


@rules("sum.dim_IntList", "mean.dim", "prod.dim_int")
def _total(op: ir.Operation, x: ir.Value, axes: Any = None, *_: object) -> None:
    r = _over(op, x, axes)
    total = wide(r.input(x).to(dtype_of(op.result))).apply("prod" if stem(op) == "prod" else "sum")
    r.replace(op.results, (total / r.count if stem(op) == "mean" else total, r.kept))


@rules("sum", "mean", "prod")
def _whole_total(op: ir.Operation, x: ir.Value, *_: object) -> None:
    _total(op, x)


@rules("any", "any.dim", "any.dims", "all", "all.dim", "all.dims")
def _truth(op: ir.Operation, x: ir.Value, axes: Any = None, *_: object) -> None:
    r = Reducing(stem(op), shape_of(x)) if axes == [] else _over(op, x, axes)
    flags = r.input(x).to(BOOL).to(I32)
    r.replace(op.results, (flags.apply("max" if stem(op) == "any" else "min") > 0, r.kept))


@rules("amax", "amin", "max", "min", "max.dim", "min.dim", "argmax", "argmin")
def _extreme(op: ir.Operation, x: ir.Value, axes: Any = None, *_: object) -> None:
    """Rewrite a max or min, and its index. That is of the first tie, or of the first NaN."""
    if (finds := stem(op).startswith("arg")) and axes is None:
        x, axes = torch_ir.view(x, [math.prod(shape_of(x))]), 0
    r = _over(op, x, axes)
    best = (value := wide(r.input(x))).apply(stem(op)[-3:])
    results = [] if finds else [(best, r.kept)]
    if isinstance(axes, int):
        at = position(axes % len(r.shape), index_type(r.count))
        first = where(value.eq(best) | value.is_nan(), at, at.dtype.limits[1]).apply("min")
        results.append((first, r.kept))
    r.replace(op.results, *results)


@rules("aminmax")
def _range(op: ir.Operation, x: ir.Value, axis: int | None, _: bool) -> None:
    r = _over(op, x, axis)
    r.replace(op.results, *((wide(r.input(x)).apply(end), r.kept) for end in ("min", "max")))


@rules("var.correction", "var_mean.correction")
def _variance(op: ir.Operation, x: ir.Value, axes: Any, correction: float | None, _: bool) -> None:
    r = _over(op, x, axes)
    value, lost = r.input(x), 1 if correction is None else correction
    count = r.count
    freedom = max(count - lost, 0) if is_static(count) else maximum(value.like(count) - lost, 0)
    r.replace(op.results, (value.apply(M2) / freedom, r.kept), (value.apply("sum") / count, r.kept))


@rules("_softmax", "_log_softmax")
def _softmax(op: ir.Operation, x: ir.Value, axis: int, _: bool) -> None:
    r = _over(op, x, axis)
    shifted = r.input(x) - r.input(x).apply("max")
    total = (weight := shifted.apply("rough_exp")).apply("sum")
    y = weight * (1 / total) if stem(op) == "softmax" else shifted - log(total)
    r.replace(op.results, (y, r.shape))


@rules("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_gradient(op: ir.Operation, dy: ir.Value, y: ir.Value, axis: int, _: int) -> None:
    r = _over(op, y, axis)
    given, result = r.input(dy), r.input(y)
    if "log" in stem(op):
        r.replace(op.results, (given - result.apply("rough_exp") * given.apply("sum"), r.shape))
    else:
        r.replace(op.results, (result * (given - (given * result).apply("sum")), r.shape))


@rules("cumsum", "cumprod")
def _scan(op: ir.Operation, x: ir.Value, axis: int, _: object) -> None:
    r = _over(op, x, axis)
    value = wide(r.input(x).to(dtype_of(op.result)))
    scanned = value.apply(stem(op), identity(SCANS[stem(op)], value.dtype))
    r.replace(op.results, (scanned if r.count != 1 else value, r.shape))
