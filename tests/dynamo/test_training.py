"""What a training step saves and launches: losses, recomputation, epilogue sums and optimizers."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.dynamo.recording import recorded_calls
from stridewise.runtime_bench.measure.verification import verify

CL = torch.channels_last


def strictly(function, dynamic=None, **options):
    options = {"strict": True, **options}
    return torch.compile(function, backend="stridewise", dynamic=dynamic, options=options)


def with_gradients(function, *args):
    y = function(*args)
    weights = torch.linspace(1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    return y, *torch.autograd.grad(y, [each for each in args if each.requires_grad], weights)


def saved_by(calls, elements):
    return [each.dtype for each in calls[1].args if each.numel() == elements]


def test_cross_entropy_in_each_form():
    weight = torch.rand(7)
    forms = [
        {},
        {"reduction": "none", "ignore_index": 2},
        {"reduction": "sum", "label_smoothing": 0.1},
        {"weight": weight, "label_smoothing": 0.2, "ignore_index": 0},
    ]

    def losses(x, target):
        each = [F.cross_entropy(x, target, **form).flatten() for form in forms]
        return torch.cat(
            [*each, F.nll_loss(x.log_softmax(1), target, weight, ignore_index=1)[None]]
        )

    for shape in (5, 7), (2, 7, 3, 4):
        x = (torch.randn(shape) * 10 + 1000).requires_grad_()
        target = torch.randint(7, x[:, 0].shape)
        found = with_gradients(strictly(losses, False), x, target)
        torch.testing.assert_close(found, with_gradients(losses, x, target), rtol=1e-5, atol=1e-5)


def test_cross_entropy_keeps_only_the_narrow_logits():
    def loss(x, target):
        return F.cross_entropy(x.float().view(-1, 3000), target)

    x, compiled = torch.randn(2, 8, 3000).bfloat16(), strictly(loss)
    x[..., 5] = -math.inf
    for target in torch.full((16,), -100), torch.arange(6, 22):
        with recorded_calls() as calls:
            found = with_gradients(compiled, x.requires_grad_(), target)
        torch.testing.assert_close(found, with_gradients(loss, x, target), equal_nan=True)
    assert saved_by(calls, x.numel()) == [torch.bfloat16]
    # The forward pass reads the logits once. The backward one reads them, and writes the gradient.
    moved = [sum(each.bytes for each in call.kernel.dispatches) / x.nbytes for call in calls]
    assert moved == pytest.approx([1, 2], abs=0.4)
    with pytest.raises(sw.OutOfRangeError):
        compiled(x, torch.full((16,), 3000))


class Block(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24))
        self.run = partial(checkpoint, use_reentrant=False) if checkpointed else lambda f, x: f(x)

    def forward(self, x):
        return x + self.run(self.body, x)


@pytest.mark.parametrize(("checkpointed", "hidden"), [(False, 1), (True, 0)])
def test_norms_and_activations_are_computed_again(checkpointed, hidden):
    model, x = Block(checkpointed), torch.randn(11, 24, requires_grad=True)
    with recorded_calls() as calls:
        found = with_gradients(strictly(model), x)
    torch.testing.assert_close(found, with_gradients(model, x))
    assert len(saved_by(calls, 11 * 40)) == hidden
    # The input, and the result's gradient.
    assert len(saved_by(calls, 11 * 24)) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_norms_gradients_read_its_rows_once(dtype):
    def norm(x, weight, bias):
        return F.layer_norm(x, [43], weight, bias)

    args = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((3, 1367, 43), 43, 43)]
    with recorded_calls() as calls:
        found = with_gradients(strictly(norm), *args)
    exact = with_gradients(norm, *(each.detach().double().requires_grad_() for each in args))
    assert verify([each.detach() for each in found], exact).fault is None
    assert sum(each.bytes for each in calls[1].kernel.dispatches) < 3.5 * args[0].nbytes


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second, self.shortcut = (
            nn.Sequential(nn.Conv2d(32, 32, *sizes, bias=False), nn.BatchNorm2d(32))
            for sizes in ((3, 1, 1), (3, 2, 1), (1, 2))
        )
        self.head = nn.Sequential(nn.Conv2d(32, width, 1), nn.SiLU(), nn.Conv2d(width, 32, 1))

    def forward(self, x):
        return self.head((self.second(F.silu(self.first(x))) + self.shortcut(x)).tanh())


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_80"])
def test_sums_come_from_the_epilogues(target):
    def step(model, x, autocast=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            y = model(x)
        y.backward(dy.to(y.dtype))
        return [y.detach(), *(p.grad for p in model.parameters()), *model.buffers()]

    model = Residual(64).to(memory_format=CL)
    x, dy = (torch.randn(3, 32, n, n).contiguous(memory_format=CL) for n in (14, 7))
    exact = step(copy.deepcopy(model).double(), x.double(), False)
    eager = step(copy.deepcopy(model), x)
    with recorded_calls() as calls:
        found = step(strictly(model, device="cuda-sim", target=target), x)
    for own, theirs, right in zip(found, eager, exact, strict=True):
        assert (own - right).double().norm() <= 3 * (theirs - right).double().norm()
    launches = [each for call in calls for each in call.kernel.dispatches]
    totals = [each for each in launches if "_totals" in each.name]
    # Three norms in each direction, and a bias.
    assert (len(calls), len(totals)) == (2, 7) and not any(
        "_chunks" in each.name for each in launches
    )
    assert saved_by(calls, x.numel()) == [torch.bfloat16] * 3


def test_statistics_from_an_epilogue_are_accurate_at_a_large_mean():
    conv = nn.Conv2d(32, 64, 3, padding=1).to(memory_format=CL)
    nn.init.constant_(conv.bias, 100)

    def statistics(x):
        return (y := conv(x)), *torch.var_mean(y, (0, 2, 3))

    x = torch.randn(3, 32, 13, 13).contiguous(memory_format=CL)
    with recorded_calls() as calls, torch.no_grad():
        y, *found = strictly(statistics, device="cuda-sim")(x)
    assert any(each.written == 4 for each in calls[0].kernel.dispatches)
    exact = torch.var_mean(y.double(), (0, 2, 3))
    torch.testing.assert_close(found, exact, rtol=2e-6, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("optimizer", "device"),
    [
        (torch.optim.AdamW, "cpu"),
        (partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1), "cpu"),
        (partial(torch.optim.AdamW, foreach=True), "cuda-sim"),
    ],
)
def test_an_optimizer_updates_in_place_in_few_launches(optimizer, device):
    weights = [torch.randn(shape) for shape in [(300, 200), (200,)] * 4]
    ours, theirs = (optimizer([w.clone() for w in weights], lr=0.01) for _ in range(2))
    own, eager = (each.param_groups[0]["params"] for each in (ours, theirs))
    step, addresses = strictly(ours.step, device=device), [w.data_ptr() for w in own]
    for _ in range(3):
        for pair in zip(own, eager):
            pair[0].grad = pair[1].grad = torch.randn_like(pair[0])
        with recorded_calls() as calls:
            step()
        theirs.step()
    torch.testing.assert_close(own, eager)
    (call,) = calls
    assert addresses == [w.data_ptr() for w in own] and not call.kernel.outputs
    assert len(call.kernel.dispatches) <= (4 if device == "cpu" else 8)
    # AdamW reads four tensors, and writes three.
    assert sum(d.bytes for d in call.kernel.dispatches) < 7.1 * sum(w.nbytes for w in own)
