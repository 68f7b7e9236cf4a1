"""Rewrite layer, group and batch norms, and their gradients, as `stridewise.fold`.

With rstd = 1 / sqrt(var + eps), u = (x - mean) * rstd and g = dy * w, the gradients are

    dx = (g - mean(g) - u * mean(g * u)) * rstd,  dw = sum(dy * u),  db = sum(dy).
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from iree.compiler import ir

from stridewise.passes.ir.terms import Term
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.elementwise.functions import sqrt
from stridewise.passes.kernels.reduction.op import Reducing, Result
from stridewise.passes.kernels.reduction.problem import M2
from stridewise.passes.transforms.rewriting import Rewriting, Rules

rules = Rules()
Maybe: TypeAlias = ir.Value | None


class NormalizeNorms(Rewriting):
    """Rewrites norms and their gradients as reductions.

    torch gives instance norm as a batch norm of one image, and RMS norm in plain ops.
    """

    rules = rules


def _statistics(r: Reducing, x: Term, eps: float) -> tuple[Term, Term]:
    return x.apply("sum") / r.count, 1 / sqrt(x.apply(M2) / r.count + eps)


def _parameter(
    r: Reducing, value: Maybe, like: Term, shape: Sequence[int] | None = None, default: int = 1
) -> Term:
    return like.like(default) if value is None else r.input(value, shape).to(like.dtype)


def _normalized(
    r: Reducing, x: ir.Value, w: Maybe, b: Maybe, eps: float, shape: Sequence[int] | None = None
) -> list[Result]:
    mean, rstd = _statistics(r, value := r.input(x), eps)
    y = (value - mean) * (rstd * _parameter(r, w, value, shape))
    y = y if b is None else y + _parameter(r, b, value, shape)
    return [(y, r.shape), (mean, r.kept), (rstd, r.kept)]


def _channels(x: ir.Value, batch: int = 1, channels: int | None = None) -> tuple[int, ...]:
    shape = shape_of(x)
    return batch, shape[1] if channels is None else channels, *[1] * (len(shape) - 2)


def _trailing(x: ir.Value, sizes: Sequence[int]) -> range:
    return range(len(shape_of(x)) - len(sizes), len(shape_of(x)))


def _spatial(x: ir.Value) -> range:
    return range(2, len(shape_of(x)))


@rules("native_layer_norm")
def _layer(op: ir.Operation, x: ir.Value, sizes: list[int], w: Maybe, b: Maybe, eps: float) -> None:
    r = Reducing("layer_norm", shape_of(x), _trailing(x, sizes))
    r.replace(op.results, *_normalized(r, x, w, b, eps))


@rules("native_layer_norm_backward")
def _layer_gradients(
    op: ir.Operation,
    dy: ir.Value,
    x: ir.Value,
    sizes: list[int],
    mean: ir.Value,
    rstd: ir.Value,
    w: Maybe,
    *_: object,
) -> None:
    rows = Reducing("layer_norm_dx", shape_of(x), inner := _trailing(x, sizes))
    columns = Reducing("layer_norm_dw", shape_of(x), range(inner.start))
    for r in rows, columns:
        given, scale = r.input(dy), r.input(rstd, rows.kept)
        unit = (r.input(x) - r.input(mean, rows.kept)) * scale
        if r is columns:
            dw, db = (given * unit).apply("sum"), given.apply("sum")
            r.replace(list(op.results)[1:], (dw, r.kept), (db, r.kept))
        else:
            given *= _parameter(r, w, given)
            along = unit * ((given * unit).apply("sum") / r.count)
            r.replace(op.results, ((given - given.apply("sum") / r.count - along) * scale, r.shape))


@rules("native_group_norm")
def _group(op: ir.Operation, x: ir.Value, w: Maybe, b: Maybe, *settings: Any) -> None:
    _, channels, _, groups, eps = settings
    r = Reducing("group_norm", shape_of(x), _spatial(x))
    r.spans[1] = channels // groups
    r.replace(op.results, *_normalized(r, x, w, b, eps, _channels(x)))


@rules("native_group_norm_backward")
def _group_gradients(
    op: ir.Operation,
    dy: ir.Value,
    x: ir.Value,
    mean: ir.Value,
    rstd: ir.Value,
    w: Maybe,
    *settings: Any,
) -> None:
    """Rewrite group norm's backward pass as two passes over the images and three small ops.

    Both passes read their statistics per channel, whatever the groups.
    """
    batch, channels, pixels, groups, _ = settings
    each, by_group = _channels(x, batch), _channels(x, batch, groups)
    r = Reducing("group_norm_means", each)
    (means,) = r.emit((r.input(mean, by_group), each))

    r = Reducing("group_norm_sums", shape_of(x), _spatial(x))
    given, centred = r.input(dy), r.input(x) - r.input(means)
    sums = r.emit((given.apply("sum"), each), ((given * centred).apply("sum"), each))

    r = Reducing("group_norm_dw", each, [0])
    plain, moment = map(r.input, sums)
    dw, db = (moment * r.input(rstd, by_group)).apply("sum"), plain.apply("sum")
    r.replace(list(op.results)[1:], (dw, r.kept), (db, r.kept))

    r = Reducing("group_norm_factors", each)
    r.spans[1], scale = channels // groups, r.input(rstd, by_group)
    weight = _parameter(r, w, scale, _channels(x))
    plain, moment = ((r.input(v) * weight).apply("sum") / (r.count * pixels) for v in sums)
    terms = weight * scale, moment * scale * scale * scale, plain * scale
    factors = r.emit(*((term, each) for term in terms))

    r = Reducing("group_norm_dx", shape_of(x))
    own, along, shift = map(r.input, factors)
    dx = r.input(dy) * own - (r.input(x) - r.input(means)) * along - shift
    r.replace(op.results, (dx, r.shape))


@rules("_native_batch_norm_legit.no_stats")
def _batch_alone(op: ir.Operation, x: ir.Value, w: Maybe, b: Maybe, *settings: Any) -> None:
    _batch(op, x, w, b, None, None, *settings)


@rules("_native_batch_norm_legit_functional")
def _batch(
    op: ir.Operation,
    x: ir.Value,
    w: Maybe,
    b: Maybe,
    means: Maybe,
    variances: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    if not training:
        return
    r = Reducing("batch_norm", shape_of(x), [0, *_spatial(x)])
    results = _normalized(r, x, w, b, eps, r.kept)
    news = results[1][0], r.input(x).apply(M2) / (r.count - 1)
    for old, new in zip([] if means is None else [means, variances], news):
        results.append((_parameter(r, old, new, r.kept) * (1 - momentum) + new * momentum, r.kept))
    r.replace(op.results, *results)


@rules("native_batch_norm_backward")
def _batch_gradients(op: ir.Operation, dy: ir.Value, x: ir.Value, w: Maybe, *settings: Any) -> None:
    means, variances, mean, rstd, training, eps, _ = settings
    r = Reducing("batch_norm_dx", shape_of(x), [0, *_spatial(x)])
    given = r.input(dy)
    centred = r.input(x) - _parameter(r, mean if training else means, given, r.kept)
    scale = _parameter(r, rstd if training else variances, given, r.kept)
    scale = scale if training else 1 / sqrt(scale + eps)
    db, dw = given.apply("sum"), (given * centred).apply("sum") * scale
    if training:
        given = given - db / r.count - centred * (dw * scale / r.count)
    dx = given * (scale * _parameter(r, w, scale, r.kept))
    r.replace(op.results, (dx, r.shape), (dw, r.kept), (db, r.kept))
