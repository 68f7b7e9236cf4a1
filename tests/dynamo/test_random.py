"""Random ops in our kernels: their distributions, their seeds, and the backward pass's masks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from stridewise.dynamo.recording import recorded_calls
from stridewise.passes.signatures.random_math import RANDOM_BITS, threefry

COUNT = 2**18
# A statistic of so many draws strays this many deviations once in millions of runs.
LIMIT = 5 / math.sqrt(COUNT)


def strictly(function, dynamic=None, **options):
    options = {"strict": True, **options}
    return torch.compile(function, backend="stridewise", dynamic=dynamic, options=options)


def test_threefry_gives_its_authors_answer():
    key, x, y = torch.tensor([[0x13198A2E, 0x03707344], [0x243F6A88] * 2, [0x85A308D3] * 2]).int()
    assert [int(word[0]) % 2**32 for word in threefry(key, x, y)] == [0xBA3E4725, 0xF27D669E]


@pytest.mark.parametrize(
    "device", ["cpu", "cuda-sim", pytest.param("vulkan", marks=pytest.mark.vulkan)]
)
def test_every_device_draws_the_same_words(device):
    seed = torch.tensor([-7, 2**30 + 1], dtype=torch.int32)
    found = strictly(lambda seed: RANDOM_BITS(seed, [3, 5, 131], 2), device=device)(seed)
    assert torch.equal(found, RANDOM_BITS(seed, [3, 5, 131], 2))


def test_masks_have_their_rate_and_are_independent():
    twice = strictly(lambda x: (F.dropout(x, 0.3), F.dropout(x, 0.3)))
    x = torch.ones(512, 512)
    torch.manual_seed(1)
    (first, second), (later, _) = twice(x), twice(x)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert abs(float((first == 0).float().mean()) - 0.3) < LIMIT * math.sqrt(0.21)
    shifted = [first.roll(by, axis) for by in (1, 2, 8) for axis in (0, 1)]
    masks = torch.stack([first, second, later, *shifted]).flatten(1)
    assert (masks.corrcoef() - torch.eye(len(masks))).abs().max() < LIMIT
    torch.manual_seed(1)
    assert torch.equal(twice(x)[0], first)


def test_each_distribution():
    def draw(x):
        return {
            "rand": torch.rand(COUNT),
            "rand_like": torch.rand_like(x, dtype=torch.bfloat16),
            "uniform_": x.clone().uniform_(-1, 3),
            "randn": torch.randn(COUNT),
            "normal_": x.clone().normal_(2, 3),
            "bernoulli": torch.bernoulli(x / 4),
            "bernoulli_": x.clone().bernoulli_(0.25),
            "randint": torch.randint(-3, 4, (COUNT,)),
        }

    x = torch.ones(4, 16, 64, 64).contiguous(memory_format=torch.channels_last)
    found, eager = strictly(draw)(x), draw(x)
    for name, theirs in eager.items():
        own = found[name]
        assert (own.dtype, own.stride()) == (theirs.dtype, theirs.stride()), name
        own, theirs = (each.flatten().double().sort().values for each in (own, theirs))
        # Kolmogorov and Smirnov's distance between the two samples.
        ranks = (torch.searchsorted(each, theirs, right=True) for each in (own, theirs))
        assert torch.sub(*ranks).abs().max() / COUNT < LIMIT, name
    assert found["rand_like"].max() < 1


@pytest.mark.parametrize("how", ["static", "dynamic", "checkpoint"])
def test_the_backward_pass_draws_the_forward_masks_again(how):
    def drop(x):
        return F.dropout2d(F.dropout(x * 2, 0.5), 0.25)

    function = (lambda x: checkpoint(drop, x, use_reentrant=False)) if how == "checkpoint" else drop
    compiled = strictly(function, how == "dynamic")
    for side in 6, 7:
        x = torch.ones(3, 5, side, 9, requires_grad=True)
        with recorded_calls() as calls:
            (y := compiled(x)).sum().backward()
        assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < y.numel()
        assert [each.shape for each in calls[1].args] == [(2, 2), y.shape]


@pytest.mark.parametrize(
    ("device", "dtype", "options"),
    [
        ("cpu", torch.float32, {"is_causal": True}),
        ("cpu", torch.float32, {"attn_mask": torch.rand(2, 1, 1, 80) < 0.8}),
        ("cuda-sim", torch.float16, {"is_causal": True}),
    ],
)
def test_attention_drops_the_same_weights_in_both_passes(device, dtype, options):
    def attend(*args):
        return F.scaled_dot_product_attention(*args, enable_gqa=True, dropout_p=0.25, **options)

    shapes = (2, 2, 37, 16), (2, 1, 80, 16), (2, 1, 80, 16)
    args = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    with recorded_calls() as calls:
        y = strictly(attend, device=device)(*args)
        found = y, *torch.autograd.grad(y, args, dy := torch.randn_like(y))
    names = [each.name for each in calls[0].kernel.dispatches]
    assert len(calls) == 2 and not any("softmax" in name for name in names)
    assert all(each.numel() < 2 * 2 * 37 * 80 for each in calls[1].args)

    (seeds,) = (each for each in calls[0].args if each.dtype == torch.int32)
    kept = RANDOM_BITS(seeds[-1], [2, 2, 37, 80], 0) >= -(2**30)
    q, k, v = wide = [each.detach().double().requires_grad_() for each in args]
    seen = options.get("attn_mask", torch.ones(37, 80, dtype=torch.bool).tril())
    exact = ((q @ k.mT / 4).masked_fill(~seen, -math.inf).softmax(-1) * kept / 0.75) @ v
    exact = exact, *torch.autograd.grad(exact, wide, dy.double())
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(found, exact, rtol=tolerance, atol=tolerance, check_dtype=False)
