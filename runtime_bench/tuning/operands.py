"""The tensors that a problem is tuned on, and its result in float64."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from stridewise.passes.ops.products.problem import ConvProblem, Problem, operand_roles
from stridewise.passes.signatures.tensors import random_tensors
from stridewise.passes.targets import Target

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "hardswish": functional.hardswish,
}


def frozen_position(problem: Problem, target: Target) -> int | None:
    """The operand that is packed when a program loads. It counts where schedules differ in that."""
    if not (isinstance(problem, Problem) and problem.frozen_filter and target.packs_weights):
        return None
    return (
        operand_roles(problem.computes).index("filter") if isinstance(problem, ConvProblem) else 1
    )


def sample_operands(problem: Problem) -> tuple[torch.Tensor, ...]:
    """Sums come out near 1, as in a model, where an activation would otherwise only saturate."""
    operands = random_tensors(problem.operands, seed=0)
    if isinstance(problem, Problem) and problem.epilogue:
        operands[1].div_((problem.flops / 2 / problem.result.elements) ** 0.5)
    return operands


def reference_result(problem: Problem, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """A problem that is no product brings its own `reference`."""
    wide = [operand.double() for operand in operands]
    if own := getattr(problem, "reference", None):
        return torch.as_tensor(own(*wide))
    first, second, *extras = wide
    result = (
        _convolve(problem, first, second) if isinstance(problem, ConvProblem) else first @ second
    )
    for step in problem.epilogue:
        if step in _ACTIVATIONS:
            result = _ACTIVATIONS[step](result)
        else:
            result = result + extras.pop(0) if step == "add" else result * extras.pop(0)
    return result


def _convolve(problem: ConvProblem, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    windows = problem.windows
    sides = [side for w in reversed(windows) for side in (w.pad, w.reach - w.image)]

    def features(image: torch.Tensor, filter: torch.Tensor) -> torch.Tensor:
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[len(windows) - 1]
        strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
        padded = functional.pad(image, sides)
        return convolve(padded, filter, None, strides, 0, dilations, problem.groups)

    if problem.computes == "features":
        return features(first, second)
    with torch.inference_mode(False), torch.enable_grad():
        unknown = first.new_zeros(problem.result.shape, requires_grad=True)
        known = (unknown, first) if problem.computes == "image" else (first, unknown)
        return torch.autograd.grad(features(*known), unknown, second)[0]
