"""Compares results with float64 references, under a tolerance for each dtype."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
MODEL_TOLERANCE = 1e-4
TF32_TOLERANCE = 2e-3

# One element may be this many tolerances off, relative to its size plus the typical size.
_WORST_ELEMENT = 10


@dataclass(frozen=True)
class Verdict:
    """The outcome of a comparison: the relative L2 `error`, and the `fault` if it is wrong."""

    error: float | None
    fault: str | None = None


def poisoned(tensor: torch.Tensor) -> torch.Tensor:
    """Fill an output with NaN, or 113 if it is not a float, so that an unwritten element shows."""
    return tensor.fill_(math.nan if tensor.is_floating_point() else 113)


def verify(
    results: Sequence[torch.Tensor],
    references: Sequence[torch.Tensor],
    least_tolerance: float = 0,
    tf32: bool = False,
) -> Verdict:
    """Compare each result with its reference, and return the first wrong verdict, or the worst."""
    tolerances = TOLERANCES | ({torch.float32: TF32_TOLERANCE} if tf32 else {})
    verdicts = [
        _verify(
            result.to(reference.device),
            reference,
            max(tolerances.get(result.dtype, 0), least_tolerance),
        )
        for result, reference in zip(results, references, strict=True)
    ]
    wrong = (verdict for verdict in verdicts if verdict.fault)
    return next(wrong, None) or max(verdicts, key=lambda v: v.error or 0, default=Verdict(0.0))


def _verify(result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> Verdict:
    if result.shape != reference.shape:
        return Verdict(None, f"the shape is {tuple(result.shape)}, not {tuple(reference.shape)}")
    if not result.is_floating_point():
        differing = int((result != reference).sum())
        return Verdict(None, f"{differing} elements differ") if differing else Verdict(0.0)
    reference = reference.detach().double()
    # Where float64 itself is not finite, the result has to say the same.
    finite = reference.isfinite()
    if not finite.all():
        if not torch.allclose(result[~finite].double(), reference[~finite], equal_nan=True):
            return Verdict(None, "a NaN or an infinity is missing")
        result, reference = result[finite], reference[finite]
    if unwritten := int((~result.isfinite()).sum()):
        return Verdict(None, f"{unwritten} of {result.numel()} elements are NaN or infinite")
    if not result.numel():
        return Verdict(0.0)
    difference = result.double().sub_(reference).abs_()
    size = max(float(reference.norm()), torch.finfo(result.dtype).tiny)
    error = float(difference.norm()) / size
    if error > tolerance:
        return Verdict(error, f"the relative error is {error:.1e}, and the bound is {tolerance:g}")
    typical = size / math.sqrt(result.numel())
    worst = float(difference.div_(reference.abs().add_(typical)).max())
    if worst > (bound := _WORST_ELEMENT * tolerance):
        return Verdict(error, f"one element is off by {worst:.1e}, and the bound is {bound:g}")
    return Verdict(error)
