"""Describes a model's convolution or matmul as a signature, so that it can be run by itself."""

import json
from contextlib import suppress

from stridewise.core.dtypes import U8
from stridewise.errors import InvalidValueError
from stridewise.passes.kernels.gemm.problem import ConvProblem, MatmulProblem, Window
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.passes.signatures.matmul import MatmulSignature

_DIRECTIONS = {"features": "forward", "image": "input_grad", "filter": "weight_grad"}


def layer_of(problem: object) -> str | None:
    """Return the problem's signature as JSON, or None if no signature can describe it."""
    with suppress(InvalidValueError):
        if isinstance(problem, ConvProblem):
            return json.dumps(_convolution(problem).to_json())
        if isinstance(problem, MatmulProblem):
            return json.dumps(_matmul(problem).to_json())
    return None


def _convolution(problem: ConvProblem) -> ConvSignature:
    return ConvSignature(
        problem.image.shape,
        problem.filter.shape,
        stride=[window.stride for window in problem.windows],
        padding=[(window.pad, _trailing_pad(window)) for window in problem.windows],
        dilation=[window.dilation for window in problem.windows],
        groups=problem.groups,
        dtype=problem.dtype,
        input_layout=problem.image.permutation,
        weight_layout=problem.filter.permutation,
        output_layout=problem.features.permutation,
        direction=_DIRECTIONS[problem.computes],
        unsigned_input=problem.image.dtype == U8,
    )


def _trailing_pad(window: Window) -> int:
    """Return a trailing padding that gives the window's output size.

    A stride allows several. The model most likely pads both sides alike, so that is preferred.
    """
    least = window.reach - window.image
    return window.pad if least <= window.pad < least + window.stride else max(least, 0)


def _matmul(problem: MatmulProblem) -> MatmulSignature:
    left, right = problem.operands[:2]
    return MatmulSignature(
        left.shape,
        right.shape,
        dtype=problem.dtype,
        input_layout=left.order,
        other_layout=right.order,
        output_layout=problem.result.order,
    )
