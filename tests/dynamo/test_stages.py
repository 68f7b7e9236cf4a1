"""A backward pass that runs in stages, between which saved activations are freed."""

import copy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from stridewise.passes.compiler import planning
from stridewise.runtime_bench.runtime import kernel


@pytest.fixture
def alive(monkeypatch):
    """How many of the backward pass's inputs are still allocated at each stage."""
    counts, run_in_stages = [], kernel.run_in_stages

    def watched(session, tensors, fitted):
        inputs = [StorageWeakRef(each.untyped_storage()) for each in tensors.values()]

        def run_stage(*stage):
            counts.append(sum(not each.expired() for each in inputs))
            type(session).run_stage(session, *stage)

        session.run_stage = run_stage
        return run_in_stages(session, tensors, fitted)

    monkeypatch.setattr(planning, "_LEAST_STAGE_BYTES", 0)
    monkeypatch.setattr(kernel, "run_in_stages", watched)
    return counts


def trained(batches, *, retains=False, dynamic=False, **options):
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(24, 24), nn.Tanh())))
    twin, options = copy.deepcopy(model), {"strict": True, **options}
    fast = torch.compile(twin, backend="stridewise", options=options, dynamic=dynamic)
    for x in (torch.randn(rows, 24) for rows in batches):
        for loss in model(x).sum(), fast(x).sum():
            if retains:
                loss.backward(retain_graph=True)
            loss.backward()
    for ours, theirs in zip(twin.parameters(), model.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


def test_activations_are_freed_as_the_stages_pass(alive):
    trained([9])
    assert len(alive) >= 3 and alive == sorted(alive, reverse=True) and alive[-1] < alive[0]


def test_a_graph_that_is_retained_keeps_its_activations(alive):
    with torch._functorch.config.patch(donated_buffer=False):
        trained([9], retains=True)
    assert alive


def test_stages_take_any_size(alive):
    trained([9, 5, 30], dynamic=True)
    assert len(alive) >= 9


def test_stages_are_launched_on_cuda(alive, mock_cuda):
    trained([9, 9], device="cuda")
    assert len(alive) >= 6
