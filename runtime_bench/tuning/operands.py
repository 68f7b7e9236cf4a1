"""Makes the operands that a problem is tuned on, and its reference result in float64."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from stridewise.core.dtypes import KERNEL_FLOATS
from stridewise.core.targets import Target
from stridewise.passes.ir.terms import Term, unrounded, walk
from stridewise.passes.kernels.gemm.problem import NARROW, ConvProblem, GemmProblem, operand_roles
from stridewise.passes.signatures.tensors import random_tensors, torch_dtype

# The ops of terms that torch has under another name. Any other is a function of torch's.
_IN_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "shr_unsigned": lambda a, n: (a >> n) & ~(-2 << (8 * a.itemsize - 1 - n)),
    "div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "rem": torch.fmod,
    "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype),
    "select": torch.where,
    "rough_exp": torch.exp,
    "rough_reciprocal": torch.reciprocal,
}


def frozen_position(problem: GemmProblem, target: Target) -> int | None:
    """Return the position of the operand that is packed when a program loads, or None.

    Only targets that pack weights have one, since only there do schedules differ in it.
    """
    if not (isinstance(problem, GemmProblem) and problem.frozen_filter and target.packs_weights):
        return None
    if isinstance(problem, ConvProblem):
        return operand_roles(problem.computes).index("filter")
    return 1


def sample_operands(problem: GemmProblem) -> tuple[torch.Tensor, ...]:
    """Return random operands. Before an epilogue, the accumulators come out exact and near 1.

    Otherwise an activation would only saturate, and a comparison could go either way.
    """
    operands = random_tensors(problem.operands, seed=0)
    if getattr(problem, "narrow_filter", False):
        at = (
            operand_roles(problem.computes).index("filter")
            if isinstance(problem, ConvProblem)
            else 1
        )
        operands[at].clamp_(-NARROW, NARROW)
    if isinstance(problem, GemmProblem) and problem.epilogue and problem.dtype in KERNEL_FLOATS:
        k = problem.flops // 2 // problem.result.elements
        operands[0].mul_(4).round_().div_(4)
        operands[1].mul_(4).round_().div_(4 << k.bit_length() // 2)
    return operands


def reference_result(problem: GemmProblem, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """Compute a problem's result in float64. One that is not a GEMM has its own `reference`."""
    wide = [operand.double() for operand in operands]
    if own := getattr(problem, "reference", None):
        return torch.as_tensor(own(*wide))
    first, second = wide[:2]
    result = (
        _convolve(problem, first, second) if isinstance(problem, ConvProblem) else first @ second
    )
    if (term := problem.term) is None:
        return result
    return _evaluated(unrounded(term), [result, *operands[2:]]).double().expand(result.shape)


def _evaluated(term: Term, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """Evaluate an epilogue in torch, in the term's own dtypes."""
    known: dict[Term, torch.Tensor] = {}
    for t in walk([term]):
        args, dtype = [known[arg] for arg in t.args], torch_dtype(t.dtype)
        if t.op in ("operand", "constant"):
            value = operands[t.number] if t.op == "operand" else t.number
            known[t] = torch.as_tensor(value, dtype=dtype, device=operands[0].device)
        elif t.op in ("cast", "bitcast"):
            known[t] = args[0].to(dtype) if t.op == "cast" else args[0].view(dtype)
        else:
            known[t] = (_IN_TORCH.get(t.op) or getattr(torch, t.op))(*args)
    return known[term]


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
