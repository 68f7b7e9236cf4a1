import re

import pytest
import torch

import stridewise as sw
from stridewise.core import probing
from stridewise.core.probing import ProbePlan
from stridewise.passes.compiler.standalone import compile_probes
from stridewise.runtime_bench.devices.registry import find_target

RUNNING = ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan)]


def probes(name):
    return {each.manifest.name: sw.Kernel(each) for each in compile_probes(find_target(name))}


def run(kernel, plan, data):
    return kernel(torch.tensor(plan, dtype=torch.int32), data)


def zeros_for(kernel, dtype=torch.float32):
    return torch.zeros(kernel.artifact.manifest.interface.inputs[-1].shape, dtype=dtype)


def innermost_loop(kernel):
    """The instructions from the label that the longest jump backwards goes to, up to that jump."""
    (listing,) = kernel.artifact.manifest.listings.values()
    loops = re.findall(
        r"^([.$]\w+):(?=((?:(?!^[.$]\w+:).)*?)\s\1\b)", listing.assembly, re.M | re.S
    )
    lines = [line.split() for line in max((body for _, body in loops), key=len).splitlines()]
    return [" ".join(words) for words in lines if words and not words[0].startswith(("#", "//"))]


@pytest.mark.parametrize("name", RUNNING)
def test_the_fma_kernel_does_as_many_operations_as_it_claims(name):
    kernel = probes(name)[probing.FMA]
    start = zeros_for(kernel)
    start[:2] = 1
    assert 2 * run(kernel, ProbePlan(5, 0, 0, 0), start).sum() == 5 * kernel.dispatches[0].flops


@pytest.mark.parametrize("name", RUNNING)
def test_the_read_kernel_reads_the_bytes_that_it_claims_within_its_working_set(name):
    kernel, target = probes(name)[probing.READ], find_target(name)
    size, plan = dict(enumerate(probing.read_plans(target)))[5]
    data = zeros_for(kernel)
    data[: size // 4] = 1
    read = 4 * run(kernel, plan._replace(turns=3 * plan.turns), data).sum()
    assert read == 3 * plan.turns * kernel.dispatches[0].bytes >= 3 * size
    data[: size // 4 - 1] = 0
    assert run(kernel, plan, data).sum() > 0


@pytest.mark.parametrize("name", RUNNING)
def test_the_chase_follows_its_links(name):
    kernel = probes(name)[probing.CHASE]
    links = zeros_for(kernel, torch.int32)
    links[:100] = torch.arange(1, 101)
    assert run(kernel, ProbePlan(2, 0, 0, 7), links) == 7 + 2 * probing.LINKS_PER_ITERATION


def test_the_cpu_bandwidth_loop_holds_loads_and_little_else():
    loop = innermost_loop(probes("cpu:x86-64-v3")[probing.READ])
    loads = [line for line in loop if re.match(r"vaddps.*\[|vaddps.*\(", line)]
    assert len(loads) == 16
    # The count, the step, the mask, the address and the branch.
    assert len(loop) - len(loads) <= 6, loop
    assert not [line for line in loop if re.match("i?mul|i?div|vmov", line)]


@pytest.mark.parametrize(
    ("name", "load", "count"), [(probing.READ, "ld.global", 4), (probing.SHARED, "ld.shared", 8)]
)
def test_the_cuda_bandwidth_loops_hold_loads_and_little_else(name, load, count):
    loop = innermost_loop(probes("cuda:sm_80")[name])
    loads = [line for line in loop if line.startswith(load)]
    sums = [line for line in loop if re.match(r"add\S*f32", line)]
    assert loads and len(loads) % count == 0
    assert len(loop) - len(loads) - len(sums) <= 12 * len(loads) // count, loop
    assert not [line for line in loop if re.match(r"div|rem|st\.|bar", line)]
