"""Any Python is traced rightly or refused, and the user's objects stay as they were."""

import functools
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support.checks import Function
from torch import nn
from torch.export import Dim
from torch.nn import functional

import stridewise as sw
from stridewise.passes.frontend import fast_tracer

X = torch.tensor([[1.0, -2, 3, 4], [0, 5, -6, 7]])
SHAPES = pytest.mark.parametrize("shapes", [None, ({0: Dim.AUTO},)], ids=["fixed", "changing"])


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.weight, self.plain = nn.Parameter(torch.arange(4.0)), torch.arange(4.0)
        self.register_buffer("total", torch.arange(4.0))
        self.step, self.kept, self.calls = step, None, []

    def forward(self, x):
        self.calls.append(1)
        return x + self.step(self, x)

    def assert_untouched(self):
        assert (self.kept, self.calls) == (None, [])
        for tensor in self.weight, self.plain, self.total:
            assert tensor.tolist() == [0, 1, 2, 3]


def assigned(owner, name, value):
    setattr(owner, name, value)
    return getattr(owner, name)


def caught(attempt):
    try:
        return attempt()
    except:  # noqa: E722
        return -1


REFUSED = {
    "data": lambda s, x: assigned(s.weight, "data", s.weight.data.clamp(0, 1)),
    "data of a plain tensor": lambda s, x: assigned(s.plain, "data", s.plain * 2),
    "first input": lambda s, x: assigned(s, "kept", x * 1) if s.kept is None else s.kept,
    "numpy": lambda s, x: torch.from_numpy(x.numpy() * 2),
    "numpy of a constant": lambda s, x: torch.from_numpy(np.asarray(s.plain) * 2),
    "dlpack": lambda s, x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x * 2)),
    "caught read": lambda s, x: caught(lambda: int(x.max())),
    "caught branch": lambda s, x: caught(lambda: 1 if x.max().item() > 0 else 2),
}


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_what_a_kernel_cannot_repeat_is_refused_and_changes_nothing(name, wrapped):
    model = Stateful(REFUSED[name])
    with pytest.raises((sw.UnsupportedError, sw.CompileError)):
        sw.export((lambda x: model(x)) if wrapped else model, (X,))
    model.assert_untouched()


KEPT_AS_STATE = {
    "in place": lambda s, x: s.plain.add_(1),
    "through data": lambda s, x: s.weight.data.mul_(2),
    "through a view": lambda s, x: s.total[1:].add_(x[0, 1:]).sum(),
    "buffer": lambda s, x: assigned(s, "total", s.total + x[0]),
    "attribute": lambda s, x: assigned(s, "plain", s.plain + 1),
    "caught change": lambda s, x: caught(lambda: s.plain.add_(1)),
}


@pytest.mark.parametrize("wrapped", [False, True])
@torch.no_grad()
def test_each_way_of_changing_a_tensor_is_state_and_changes_nothing(wrapped):
    models = nn.ModuleList(map(Stateful, KEPT_AS_STATE.values()))

    class All(nn.Module):
        def forward(self, x):
            return [model(x) for model in self.models]

    (whole := All()).models = models
    kernel = sw.compile((lambda x: whole(x)) if wrapped else whole, (X,))
    results = [kernel(X) for _ in range(3)]
    for model in models:
        model.assert_untouched()
    torch.testing.assert_close(results, [whole(X) for _ in range(3)])


@SHAPES
def test_a_lazy_table_and_a_saved_activation_compile_and_are_not_left_behind(shapes):
    @functools.cache
    def ones():
        return torch.ones(4)

    class Slotted:
        __slots__ = ("last",)

    def step(self, x):
        slotted.last = local.last = x * 2
        self.kept = torch.arange(4.0) if self.kept is None else self.kept
        return self.kept + ones() + self.weight.data

    model, slotted, local = Stateful(step), Slotted(), threading.local()
    kernel = sw.compile(lambda x: model(x), (X * 0,), dynamic_shapes=shapes)
    model.assert_untouched()
    assert not hasattr(slotted, "last") and not vars(local)
    torch.testing.assert_close(kernel(X), model(X))


def test_autocasts_cache_keeps_no_traced_weight():
    layer = nn.Linear(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        sw.export(layer, (X,))
        assert layer(X).isfinite().all()


def test_a_bug_of_the_fast_tracer_is_not_hidden(monkeypatch):
    monkeypatch.setattr(fast_tracer, "_callers", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sw.export(nn.ReLU(), (X,))


def test_ordinary_layers_need_no_torch_export(monkeypatch):
    monkeypatch.setattr(torch.export, "export", None)
    layer = nn.TransformerEncoderLayer(4, 2, 8).eval()
    assert "aten.bmm" in sw.export(layer, (X[None],)).mlir


@pytest.mark.parametrize(
    ("function", "refused", "served"),
    [
        (lambda x: x * 1 if x.shape[0] == 1 else x - x.mean(0), (1, 3), (3, 1)),
        (lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x * 3, (1, 1), (1, 3)),
        (lambda x: x[:2] * 2 if x.shape[0] > 1 else x.repeat(2, 1) * 2, (1, 3), (2, 1)),
    ],
)
def test_a_size_of_1_is_told_from_the_graph_and_not_from_the_example(function, refused, served):
    shapes = (({0: Dim.AUTO, 1: Dim.AUTO},),)
    kernel = sw.compile(Function(function), (torch.zeros(4, 5),), dynamic_shapes=shapes)
    torch.testing.assert_close(kernel(x := torch.randn(served)), function(x))
    with pytest.raises(sw.InvalidValueError):
        kernel(torch.randn(refused))


def test_a_step_that_is_skipped_at_a_size_of_1_allows_it():
    layer = nn.Linear(4, 3)

    def function(x):
        scale = x[:1].expand_as(x) if x.shape[0] != 1 else x
        return layer((x * scale).transpose(0, 1))

    kernel = sw.compile(function, (torch.zeros(2, 3, 4),), dynamic_shapes=({0: Dim.AUTO},))
    torch.testing.assert_close(kernel(x := torch.randn(1, 3, 4)), function(x))


@pytest.mark.parametrize("ahead", [False, True])
def test_one_hot_raises_for_a_class_out_of_range(ahead):
    def function(classes):
        return functional.one_hot(classes, 3)

    good = torch.tensor([[0, 2]])
    fast = sw.compile(function, (good,)) if ahead else torch.compile(function, backend="stridewise")
    assert torch.equal(fast(good), function(good))
    for bad in 3, -1:
        with pytest.raises(sw.OutOfRangeError):
            fast(torch.tensor([[0, bad]]))


def test_a_weights_values_may_be_read_and_a_needless_move_is_no_change():
    def step(self, x):
        self.to(x.device)
        return x * sum(self.total.tolist()) + self.plain.tolist()[1] if self.flag else x

    model = Stateful(step)
    model.flag = torch.tensor(True)
    torch.testing.assert_close(sw.compile(model, (X,))(X), model(X))


@pytest.mark.parametrize("returned", [False, True])
def test_an_argument_that_is_given_a_tensor_has_to_be_returned(returned):
    def function(x, state):
        state["sum"] = state["sum"] + x
        return state if returned else x * 2

    state = {"sum": X}
    with nullcontext() if returned else pytest.raises(sw.UnsupportedError, match="cannot repeat"):
        assert torch.equal(sw.compile(function, (X, state))(X, state)["sum"], X * 2)
    assert state["sum"] is X


def test_a_global_is_restored():
    def function(x):
        global X
        X = x * 2
        return x + 1

    before = X
    sw.export(function, (X,))
    assert X is before


def test_a_numpy_array_is_restored_and_may_change_only_if_no_op_reads_it():
    counts = np.zeros(4, "float32")

    def function(x, reads):
        counts[0] += 1
        return x + torch.from_numpy(counts) if reads else x + 1

    sw.export(function, (X, False))
    with pytest.raises(sw.UnsupportedError):
        sw.export(function, (X, True))
    assert not counts.any()


def test_the_float64_reference_leaves_no_table_behind(tmp_path):
    model = Stateful(lambda s, x: assigned(s, "kept", torch.ones(4)))
    sw.compile(lambda x: model(x), (X,)).save(tmp_path / "model.swb")
    model.assert_untouched()
