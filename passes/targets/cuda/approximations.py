"""Uses the hardware's approximate exponential and reciprocal in terms that end in f16 or bf16.

Each is one instruction, and within a few units of f32's last place, which is 2 ** -13 of f16's. A
division that a program asks for stays exact, since its result may be rounded down or compared.
"""

import functools
import math
from dataclasses import replace
from typing import Any

from stridewise.core.dtypes import BF16, F32, HALF_TYPES
from stridewise.passes.ir.launch import Loops
from stridewise.passes.ir.terms import Term, rewritten, where
from stridewise.passes.kernels.elementwise.functions import with_sign
from stridewise.passes.kernels.maps.group import Bound, MapGroup
from stridewise.passes.targets.cuda.ptx import INSTRUCTION, PtxBuilder
from stridewise.passes.targets.gpu.maps import GpuMaps

_LOG2_E = 1 / math.log(2)
# Below this, tanh's series has more digits than a formula in exponentials.
_SMALL = 0.04


@functools.lru_cache(maxsize=256)
def approximated(term: Term | None) -> Any:
    """Return a term with the cheap instructions in it, if its result is an f16 or a bf16."""
    if term is None or term.dtype not in HALF_TYPES:
        return term
    # bf16 has f32's range, so its exponentials may end among the subnormal numbers.
    flushes = ".ftz" * (term.dtype != BF16)

    def rule(t: Term) -> Term:
        match t.op if t.dtype == F32 else None, t.args:
            case "exp", [x]:
                return _exp(x, "")
            case "rough_exp", [x]:
                return _exp(x, ".ftz")
            case "rough_reciprocal", [Term(op="add", args=[Term(op=op), _]) as x] if op != "mul":
                # A sigmoid's divisor may be so large that its reciprocal is subnormal.
                return x.apply(f"{INSTRUCTION}rcp.approx{flushes}.f32")
            case "rough_reciprocal", [x]:
                return x.apply(f"{INSTRUCTION}rcp.approx.ftz.f32")
            case "add", [Term(op="mul", args=[a, b]), c] if INSTRUCTION in a.op + b.op:
                # A polynomial in an approximate value has no exact rounding to keep.
                return a.apply("fma", b, c)
            case "tanh", [x]:
                inverse = (_exp(abs(x) * 2, ".ftz") + 1).apply(f"{INSTRUCTION}rcp.approx.ftz.f32")
                return where(
                    abs(x) < _SMALL, x * (x * x * (-1 / 3) + 1), with_sign(1 - 2 * inverse, x)
                )
        return t

    return rewritten([term], rule)[0]


def _exp(x: Term, flushing: str) -> Term:
    factor = _LOG2_E
    if x.op == "mul" and x.args[1].known is not None:
        x, factor = x.args[0], factor * x.args[1].known
    return (x * factor).apply(f"{INSTRUCTION}ex2.approx{flushing}.f32")


class CudaMaps(GpuMaps):
    """Generates maps with the cheap instructions."""

    builder = PtxBuilder

    def loops(self, group: MapGroup) -> Loops:
        def cheaper(each: Bound) -> Bound:
            return Bound(replace(each.problem, term=approximated(each.problem.term)), each.slots)

        return super().loops(MapGroup(tuple(tuple(map(cheaper, run)) for run in group.runs)))
