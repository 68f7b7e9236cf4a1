"""Layer, RMS, group and batch norms, and their gradients, become `stridewise.fold`."""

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
    """torch gives instance norm as a batch norm of one image, and RMS norm in plain ops."""

    rules = rules


def _statistics(f: Reducing, x: Term, eps: float) -> tuple[Term, Term]:
    return x.apply("sum") / f.count, 1 / sqrt(x.apply(M2) / f.count + eps)


def _parameter(
    f: Reducing, value: Maybe, like: Term, shape: Sequence[int] | None = None, default: int = 1
) -> Term:
    return like.like(default) if value is None else f.input(value, shape).to(like.dtype)


def _normalized(
    f: Reducing, x: ir.Value, w: Maybe, b: Maybe, eps: float, shape: Sequence[int] | None = None
) -> list[Result]:
    mean, rstd = _statistics(f, value := f.input(x), eps)
    y = (value - mean) * (rstd * _parameter(f, w, value, shape))
    y = y if b is None else y + _parameter(f, b, value, shape)
    return [(y, f.shape), (mean, f.kept), (rstd, f.kept)]


def _channels(x: ir.Value, batch: int = 1, channels: int | None = None) -> tuple[int, ...]:
    shape = shape_of(x)
    return batch, shape[1] if channels is None else channels, *[1] * (len(shape) - 2)


def _trailing(x: ir.Value, sizes: Sequence[int]) -> range:
    return range(len(shape_of(x)) - len(sizes), len(shape_of(x)))


def _spatial(x: ir.Value) -> range:
    return range(2, len(shape_of(x)))


@rules("native_layer_norm")
def _layer(op: ir.Operation, x: ir.Value, sizes: list[int], w: Maybe, b: Maybe, eps: float) -> None:
    f = Reducing("layer_norm", shape_of(x), _trailing(x, sizes))
    f.replace(op.results, *_normalized(f, x, w, b, eps))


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
    for f in rows, columns:
        given, scale = f.input(dy), f.input(rstd, rows.kept)
        unit = (f.input(x) - f.input(mean, rows.kept)) * scale
        if f is columns:
            f.replace(
                list(op.results)[1:],
                ((given * unit).apply("sum"), f.kept),
                (given.apply("sum"), f.kept),
            )
        else:
            given *= _parameter(f, w, given)
            along = unit * ((given * unit).apply("sum") / f.count)
            f.replace(op.results, ((given - given.apply("sum") / f.count - along) * scale, f.shape))


@rules("native_group_norm")
def _group(op: ir.Operation, x: ir.Value, w: Maybe, b: Maybe, *settings: Any) -> None:
    _, channels, _, groups, eps = settings
    f = Reducing("group_norm", shape_of(x), _spatial(x))
    f.spans[1] = channels // groups
    f.replace(op.results, *_normalized(f, x, w, b, eps, _channels(x)))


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
    """The two passes over the images read a number for each channel, whatever the groups."""
    batch, channels, pixels, groups, _ = settings
    each, by_group = _channels(x, batch), _channels(x, batch, groups)
    f = Reducing("group_norm_means", each)
    (means,) = f.emit((f.input(mean, by_group), each))

    f = Reducing("group_norm_sums", shape_of(x), _spatial(x))
    given, centred = f.input(dy), f.input(x) - f.input(means)
    sums = f.emit((given.apply("sum"), each), ((given * centred).apply("sum"), each))

    f = Reducing("group_norm_dw", each, [0])
    plain, moment = map(f.input, sums)
    f.replace(
        list(op.results)[1:],
        ((moment * f.input(rstd, by_group)).apply("sum"), f.kept),
        (plain.apply("sum"), f.kept),
    )

    f = Reducing("group_norm_factors", each)
    f.spans[1], scale = channels // groups, f.input(rstd, by_group)
    weight = _parameter(f, w, scale, _channels(x))
    plain, moment = ((f.input(v) * weight).apply("sum") / (f.count * pixels) for v in sums)
    factors = f.emit(
        (weight * scale, each), (moment * scale * scale * scale, each), (plain * scale, each)
    )

    f = Reducing("group_norm_dx", shape_of(x))
    own, along, shift = map(f.input, factors)
    f.replace(
        op.results, (f.input(dy) * own - (f.input(x) - f.input(means)) * along - shift, f.shape)
    )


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
    f = Reducing("batch_norm", shape_of(x), [0, *_spatial(x)])
    results = _normalized(f, x, w, b, eps, f.kept)
    news = results[1][0], f.input(x).apply(M2) / (f.count - 1)
    for old, new in zip([] if means is None else [means, variances], news):
        results.append((_parameter(f, old, new, f.kept) * (1 - momentum) + new * momentum, f.kept))
    f.replace(op.results, *results)


@rules("native_batch_norm_backward")
def _batch_gradients(op: ir.Operation, dy: ir.Value, x: ir.Value, w: Maybe, *settings: Any) -> None:
    means, variances, mean, rstd, training, eps, _ = settings
    f = Reducing("batch_norm_dx", shape_of(x), [0, *_spatial(x)])
    given = f.input(dy)
    centred = f.input(x) - _parameter(f, mean if training else means, given, f.kept)
    scale = _parameter(f, rstd if training else variances, given, f.kept)
    scale = scale if training else 1 / sqrt(scale + eps)
    db, dw = given.apply("sum"), (given * centred).apply("sum") * scale
    if training:
        given = given - db / f.count - centred * (dw * scale / f.count)
    dx = given * (scale * _parameter(f, w, scale, f.kept))
    f.replace(op.results, (dx, f.shape), (dw, f.kept), (db, f.kept))
