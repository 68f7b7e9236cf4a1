"""Rules that lower matmuls and convolutions to plain reductions, where no GEMM kernel applies.

That is for f64, integers and empty tensors. `normalize-reductions` applies these rules.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import BOOL
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import clamped_index, constant, position, where
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.gemm.op import ConvOp
from stridewise.passes.kernels.gemm.problem import ConvProblem, operand_roles
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.reduction.op import Reducing, wide
from stridewise.passes.transforms.normalize_convs import convolution_rules
from stridewise.passes.transforms.rewriting import Rules

rules = Rules()


@rules("mm", "bmm", "addmm")
def _matmul(op: ir.Operation, *operands: Any) -> None:
    (*addends, a, b), (beta, alpha) = operands[:3], operands[3:] or (1, 1)
    *batch, rows, k = shape_of(a)
    r = Reducing("matmul", (*batch, rows, k, columns := shape_of(b)[-1]), [-2])
    factors = r.input(a, (*batch, rows, k, 1)), r.input(b, (*batch, 1, k, columns))
    total = (wide(factors[0]) * wide(factors[1])).apply("sum") * alpha
    # torch does not read an addend whose factor is 0, so a NaN in it does not spread.
    for addend in addends if beta != 0 else ():
        height, width = (1, 1, *shape_of(addend))[-2:]
        total += wide(r.input(addend, (height, 1, width))) * beta
    r.replace(op.results, (total, r.kept))


def _convolution(conv: ConvOp) -> ir.Value:
    """Sum the products of im2col patches and the other operand, over the axes that they share."""
    problem = conv.problem()
    named = dict(zip(operand_roles(problem.computes), conv.operands))
    is_input_gradient = problem.computes == "image"
    patches, reaches = _patches(problem, named["features" if is_input_gradient else "image"])
    n, g, _, taps, places = shape_of(patches)
    k, c = problem.feature_channels, problem.image_channels
    summed = {"features": [3, 4], "image": [2, 4], "filter": [0, 5]}[problem.computes]
    r = Reducing("convolution", (n, g, k, c, taps, places), summed)
    own = r.input(patches, (n, g, *((k, 1) if is_input_gradient else (1, c)), taps, places))
    if "filter" in named:
        other = r.input(named["filter"], (1, g, k, c, taps, 1))
    else:
        other = r.input(named["features"], (n, g, k, 1, 1, places))
    product = own.to(problem.accumulator) * other.to(problem.accumulator)
    if is_input_gradient:
        # A tap that reaches no output adds nothing, even if its weight is infinite.
        product = where(r.input(reaches(), (1, 1, 1, 1, taps, places)), product, 0)
    total = product.apply("sum")
    for bias in conv.operands[2:]:
        total += wide(r.input(bias, (1, *r.kept[1:4], 1, 1)))
    return r.emit((total.to(problem.result.dtype), r.kept))[0]


def _patches(problem: ConvProblem, x: ir.Value) -> tuple[ir.Value, Callable[[], ir.Value]]:
    """Emit im2col of `x` as (batch, group, channel, tap, place).

    Also return a function that emits the mask of the entries that are in bounds.
    """
    windows, (batch, channels, *sizes) = problem.windows, shape_of(x)
    grid = [window.taps for window in windows] + [*problem.result.shape[2:]]
    if problem.computes == "filter":
        grid[len(windows) :] = problem.features.shape[2:]
    coordinates, exists = [position(0), position(1)], constant(True, BOOL)
    for axis, (window, size) in enumerate(zip(windows, sizes)):
        tap, place = position(2 + axis), position(2 + len(windows) + axis)
        if problem.computes == "image":
            ahead = place + window.pad - tap * window.dilation
            at, exists = ahead / window.stride, exists & (ahead % window.stride).eq(0)
        else:
            at = window.position(place, tap)
        exists &= (at >= 0) & (at < size)
        coordinates.append(clamped_index(at, size, wraps=False))
    tensors, taps = Operands(), math.prod(grid[: len(windows)])
    element = where(exists, tensors.fetch(x, coordinates), 0)
    patches = tensors.tabulate(element, (batch, channels, *grid))
    shape = batch, problem.groups, channels // problem.groups, taps, math.prod(grid) // taps
    return torch_ir.view(patches, shape), partial(tensors.tabulate, exists, (1, 1, *grid))


rules.update(convolution_rules(_convolution))
