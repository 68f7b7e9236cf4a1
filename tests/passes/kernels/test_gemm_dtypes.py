"""Each operand of a GEMM, and its result, has a dtype of its own."""

import pytest
import torch
from support.checks import DEVICES

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.core.dtypes import BF16, F16, F32
from stridewise.core.spec import dense
from stridewise.passes.kernels.gemm.problem import MatmulProblem
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.tuning.candidates import compile_candidate, first_schedules


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtypes", [(F32, F16, F32), (F16, BF16, F16)], ids="-".join)
def test_operands_of_different_dtypes_are_multiplied_in_f32(device, dtypes):
    a, b, result = map(dense, "abc", [(20, 48), (48, 36), (20, 36)], dtypes)
    problem, target = MatmulProblem((a, b), result), find_target(None, device)
    assert (problem.dtype, problem.accumulator) == (F32, F32)
    options = Options(tf32_matmuls=True)
    schedule = first_schedules(problem, target, options)[0]
    kernel = sw.Kernel(compile_candidate(problem, target, options, schedule), device)
    x, y = (torch.randn(spec.shape).to(getattr(torch, spec.dtype)) for spec in (a, b))
    torch.testing.assert_close(
        kernel(x, y), (x.double() @ y.double()).to(getattr(torch, result.dtype))
    )
