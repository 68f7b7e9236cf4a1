import pytest
import torch

import stridewise as sw
from stridewise.cli.inputs import find_target
from stridewise.passes.compiler.standalone import compile_kernel
from stridewise.passes.kernels.probes import fma_kernel


@pytest.mark.parametrize("name", ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan)])
def test_the_fma_kernel_does_as_many_operations_as_it_claims(name):
    target = find_target(name)
    definition = fma_kernel(target, turns=5)
    start = torch.zeros(definition.dispatch.operands[0].shape)
    start[:2] = 1
    counts = sw.Kernel(compile_kernel(definition, target))(start)
    assert 2 * counts.double().sum() == definition.dispatch.flops
