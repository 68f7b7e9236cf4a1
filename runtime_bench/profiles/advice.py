"""Advice for a whole case, ranked by the time that it would save.

A saving is either time that was measured and would vanish, or a stated share of such time.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stridewise.core.artifact import MATRIX_INSTRUCTIONS
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.results import MODEL, STEP, CaseResult, KernelResult

# Advice that would save less of a call than this would be lost in the noise.
_WORTH_SAYING = 0.04
# What tuning saves on average. It is advised only for kernels this far below their roof.
_TUNING_SAVES, _FAR_BELOW = 0.08, 0.35
# What a GEMM saves on matrix units, and what any kernel saves in f32 rather than f64.
_MATRIX_UNITS_SAVE, _F32_SAVES = 0.6, 0.8
_HOST_DOMINATES, _HOST_SAVES = 0.4, 0.75
# Autograd's own work after a backward pass takes less than this.
_AFTER_BACKWARD, _LEAST_OPTIMIZER_US = "host, after backward", 1000


class Advice(NamedTuple):
    """Something to try, with the microseconds that it should save in each call."""

    text: str
    saves_us: float
    kernels: tuple[str, ...]
    # The option of `stridewise run` that tries it, with its value, or TUNE.
    change: tuple[str, ...] = ()


TUNE = ("tune",)


def advice_for(case: CaseResult) -> list[Advice]:
    """Return what is worth trying on a case that was timed, the largest saving first."""
    if not (median := case.median_us) or not case.kernels_us:
        return []
    # On a busy machine any launch may look slow, and every kernel far below its roof.
    is_disturbed = sum(map(case.is_disturbed, case.kernels)) > len(case.kernels) / 10
    rules = *_RULES, *(() if is_disturbed or case.is_noisy else (_packing, _tuning))
    # Without rows of its own, the host would be blamed for the time that others took.
    has_host_rows = any(row.runs_in == "host" for row in case.kernels)
    rules += (_host,) * (has_host_rows or not is_disturbed)
    found = (each for rule in rules for each in rule(case))
    worthy = (each for each in found if each.saves_us >= _WORTH_SAYING * median)
    return sorted(worthy, key=lambda each: -each.saves_us)


def _about(
    rows: Sequence[KernelResult], text: str, share: float = 1, change: tuple[str, ...] = ()
) -> Advice:
    names = tuple(dict.fromkeys(row.dispatch.name for row in rows))
    return Advice(text, share * sum(row.median_us or 0 for row in rows), names, change)


def _ours(case: CaseResult, holds: Callable[[KernelResult], object]) -> list[KernelResult]:
    return [row for row in case.kernels if row.runs_in == "kernel" and holds(row)]


def _copied_arguments(case: CaseResult) -> Iterator[Advice]:
    for row in case.kernels:
        if row.runs_in == "torch" and row.dispatch.kind == "copy":
            name = row.dispatch.name.removeprefix("copy of ")
            how = "Pass it with the example's strides, or pass sw.compile an example like it."
            yield _about([row], f"{name} is copied in each call. {how}")


def _fallbacks(case: CaseResult) -> Iterator[Advice]:
    left = [r for r in case.kernels if r.runs_in == "torch" and r.dispatch.kind != "copy"]
    for source in dict.fromkeys(row.dispatch.source for row in left):
        rows = [row for row in left if row.dispatch.source == source]
        where = f" at {source}" if source else ""
        how = 'Write it in ops that compile: options={"strict": True} says why it does not.'
        yield _about(rows, f"{rows[0].dispatch.name}{where} fell back to torch. {how}")


def _host(case: CaseResult) -> Iterator[Advice]:
    assert case.median_us
    rows = [row for row in case.kernels if row.runs_in == "host"]
    if after := [row for row in rows if row.dispatch.name == _AFTER_BACKWARD]:
        how = 'If that is an optimizer: torch.compile(optimizer.step, backend="stridewise").'
        found = _about(after, f"Code that is not compiled runs after backward. {how}", _HOST_SAVES)
        yield from [found] * (found.saves_us >= _LEAST_OPTIMIZER_US)
    own = sum(row.median_us or 0 for row in rows if row not in after)
    # Only a step's host has rows. Elsewhere it takes what the kernels leave.
    spent = own if rows else case.median_us - sum(row.median_us or 0 for row in case.kernels)
    if (share := spent / case.median_us) >= _HOST_DOMINATES:
        text = (
            f"The host takes {units.percent(share)} of a call. With 4 times the batch, "
            "the same work takes a quarter of the calls."
        )
        yield Advice(text, _HOST_SAVES * spent, tuple(row.dispatch.name for row in rows))


def _packing(case: CaseResult) -> Iterator[Advice]:
    """Advise on the copies of weights, which freezing ends, and on those of images."""
    copies = _ours(case, lambda r: r.dispatch.operands and r.op.startswith(("pack", "transpose")))
    weights = [r for r in copies if r.dispatch.operands[0].name in ("filter", "weight", "other")]
    is_training = any(row.phase == "backward" for row in case.kernels)
    is_gradient = (case.signature or {}).get("direction") == "weight_grad"
    if case.op != MODEL and not (is_training or is_gradient):
        how = 'options={"freeze": True}' if case.op == STEP else "sw.compile(module, args)"
        yield _about(weights, f"Weights are packed in each call. Freeze them: {how}.")
    images = [r for r in copies if r not in weights and len(r.dispatch.operands[0].shape) == 4]
    is_last = "NHWC" in f"{case.name} {case.command}"
    if not is_last and any(row.op.startswith("conv") for row in case.kernels):
        text = "Images are copied to another layout. Try channels-last: --layouts NHWC."
        yield _about(images, text, change=("--layouts", "NHWC"))


def _dtypes(case: CaseResult) -> Iterator[Advice]:
    def takes(row: KernelResult, dtype: str) -> bool:
        return any(spec.dtype == dtype for spec in row.dispatch.operands[:1])

    wide = _ours(case, lambda row: takes(row, "float64"))
    text = "It computes in float64, which has no fast GEMM. Try --dtype float32."
    yield _about(wide, text, _F32_SAVES, ("--dtype", "float32"))
    # Only a GPU's kernels have an occupancy, and only those whose vendor has matrix units.
    plain = _ours(
        case,
        lambda row: (
            row.occupancy
            and takes(row, "float32")
            and (row.dispatch.schedule or "").startswith("gemm")
            and not row.dispatch.resources.get(MATRIX_INSTRUCTIONS)
        ),
    )
    text = "Its float32 GEMMs leave the matrix units idle. Try --dtype float16, or --tf32."
    yield _about(plain, text, _MATRIX_UNITS_SAVE, ("--dtype", "float16"))


def _tuning(case: CaseResult) -> Iterator[Advice]:
    """Advise tuning. With no probe, the case's fastest GEMM stands in for the roof."""
    gemms = _ours(case, lambda row: row.dispatch.schedule and row.median_us)
    rates = [(row.dispatch.flops or 0) / (row.median_us or 1) for row in gemms]
    best = max(rates, default=0)
    slow = [
        row
        for row, rate in zip(gemms, rates)
        if not row.dispatch.tuned and (row.roofline or rate / (best or 1)) < _FAR_BELOW
    ]
    text = "Untuned kernels are far below their roof. Run `stridewise tune` on this workload."
    yield _about(slow, text, _TUNING_SAVES, TUNE)


_RULES: tuple[Callable[[CaseResult], Iterator[Advice]], ...] = (
    _copied_arguments,
    _fallbacks,
    _dtypes,
)
