"""Modules that update buffers or arguments in place."""

import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checks import DEVICES
from support.decoders import Decoder
from torch import nn
from torch.testing import assert_close

import stridewise as sw


class Mixed(nn.Module):
    """Has each kind of state, reads some before and some after its update, and checks indices."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("tail", torch.randn(1, 4, 2))
        self.register_buffer("ring", torch.randn(6, 4))
        self.register_buffer("count", torch.tensor(0))
        self.cache = SimpleNamespace(
            rows=torch.randn(5, 4), sums=torch.zeros(5), even=torch.tensor(True)
        )

    def forward(self, x, total, at, others):
        whole = torch.cat((self.tail, x.T[None]), -1)
        self.tail = whole[..., -2:]
        oldest = self.ring[0] * self.count
        self.ring[:-1] = self.ring[1:].clone()
        self.ring[-1] = x[0]
        self.cache.rows[at] = x[:1]
        self.cache.sums.index_add_(0, others, x[:, 0])
        self.cache.even.logical_not_()
        self.count += 1
        total[1:] += x[1:] * self.cache.even
        return self.conv(whole), oldest + self.cache.rows.sum(0), self.cache.sums + total.sum()


def arguments(seed, at=0, other=1):
    draw = torch.Generator().manual_seed(seed)
    x, total = (torch.randn(3, 4, generator=draw) for _ in range(2))
    return x, total, torch.tensor([at]), torch.tensor([other, 2, 2])


STEPS = st.one_of(
    st.sampled_from(["reset", "copy", "aliased", "transposed", "interleaved", "wrong shape"]),
    st.tuples(st.integers(-6, 5), st.integers(0, 5)),
)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_sequences_of_calls_match_eager(device):
    model = Mixed()
    untouched, first = copy.deepcopy(model), sw.compile(model, arguments(0), device=device)

    @settings(max_examples=40 if device == "cpu" else 6)
    @given(st.lists(STEPS, min_size=3, max_size=7))
    def check(steps):
        first.reset()
        kernel, eager = first, copy.deepcopy(untouched)
        for seed, step in enumerate([*steps, (0, 1)]):
            x, total, *indices = arguments(seed, *step if isinstance(step, tuple) else ())
            if step == "reset":
                kernel.reset()
                eager = copy.deepcopy(untouched)
            elif step == "copy":
                old, kernel = kernel, copy.deepcopy(kernel)
                old(x, total, *indices)
            elif step in ("aliased", "wrong shape") or step[0] in (-6, 5) or step[1] == 5:
                total = {"aliased": x[:], "wrong shape": total[1:]}.get(step, total)
                before = total.clone()
                with pytest.raises((sw.InvalidValueError, sw.OutOfRangeError)):
                    kernel(x, total, *indices)
                assert torch.equal(total, before)
            else:
                if step == "transposed":
                    total = total.T.contiguous().T
                elif step == "interleaved":
                    x, total = torch.stack((x, total), -1).unbind(-1)
                expected = eager(x, eagers := total.clone(), *indices)
                assert_close((kernel(x, total, *indices), total), (expected, eagers))

    check()
    assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0)
    assert_close(vars(model.cache), vars(untouched.cache), atol=0, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@torch.no_grad()
def test_a_decoder_layer_takes_few_launches_and_no_copy(device):
    model, token = Decoder(layers=2), torch.tensor([[3]])
    step = sw.compile(model, (token, torch.tensor([0])), device=device)
    for position in 0, 1, 140:
        given = token + position % 7, torch.tensor([position])
        assert_close(step(*given), model(*given), atol=1e-5, rtol=1e-4)
    layer = [each for each in step.dispatches if (each.module or "").startswith("layers.1")]
    assert 8 <= len(layer) <= 12
    assert [each.name for each in layer if each.kind == "copy"] == []


def test_a_step_moves_little_more_than_its_cache():
    def step(q, k, v, keys, values, at):
        keys[:, :, at], values[:, :, at] = k, v
        mask = torch.arange(keys.shape[2]) <= at[:, None]
        return nn.functional.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)

    shapes = (2, 8, 1, 128), *[(2, 2, 1, 128)] * 2, *[(2, 2, 512, 128)] * 2
    tensors = [torch.randn(shape).half() for shape in shapes]
    kernel, moved = sw.compile(step, (*tensors, torch.tensor([0])), device="cuda-sim"), []
    for at in 511, 100:
        expected = step(*(t.float() for t in tensors), torch.tensor([at])).half()
        assert_close(kernel(*tensors, torch.tensor([at])), expected, atol=2e-3, rtol=2e-3)
        sectors = sum(c.global_sectors for c in kernel.session.counters)
        moved.append(32 * sectors / (2 * tensors[-1].nbytes))
    assert 1 < moved[0] < 1.3 and moved[1] < 0.4


@torch.no_grad()
def test_a_bundle_starts_from_the_initial_state_and_a_pickle_from_the_current(tmp_path):
    model = Mixed()
    kernel = sw.compile(model, arguments(0))
    first = kernel(*arguments(1))
    kernel.save(tmp_path / "mixed.swb")
    assert_close(sw.load(tmp_path / "mixed.swb")(*arguments(1)), first)
    twin = pickle.loads(pickle.dumps(kernel))
    with pytest.warns(UserWarning, match="torch is not timed"):
        (case,) = sw.profile(kernel).cases
    assert case.status == "ok" and case.error < 1e-5
    assert_close(twin(*arguments(2)), second := kernel(*arguments(2)))

    np.savez(tmp_path / "calls.npz", *arguments(1), *arguments(2))
    script = """if True:
        import sys; sys.modules["torch"] = None
        import numpy as np, stridewise as sw
        kernel, calls = sw.load("mixed.swb"), list(np.load("calls.npz").values())
        print([spec.name for spec in kernel.inputs], kernel.outputs[0].shape)
        kernel(*map(np.copy, calls[4:]))
        kernel.reset()
        kernel(*calls[:4])
        calls[5] = np.asfortranarray(calls[5])
        np.savez("results.npz", *kernel(*calls[4:]), calls[5])
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "['x', 'total', 'at', 'others'] (1, 4, 3)\n", done.stderr
    model(*arguments(1)), model(*(given := arguments(2)))
    found = [torch.from_numpy(each) for each in np.load(tmp_path / "results.npz").values()]
    assert_close(found, [*second, given[1]])


@torch.no_grad()
def test_state_with_dynamic_shapes_and_a_training_batch_norm():
    model, x = nn.Sequential(nn.BatchNorm1d(3)), torch.randn(4, 3)

    def both(x):
        return model(x), model[0].running_mean * model[0].num_batches_tracked

    kernel = sw.compile(both, (x,), dynamic_shapes=({0: torch.export.Dim("n", min=2)},))
    assert not model[0].running_mean.any()
    assert str(kernel.inputs[0].shape[0]) == "n (at least 2)"
    for rows in 4, 9, 2:
        assert_close(kernel(x := torch.randn(rows, 3) + 1), both(x))


def test_a_check_that_depends_on_the_update_still_protects_it():
    def step(rows, table, at):
        rows[:1] += at
        return table[rows.sum(0, keepdim=True).long()]

    rows, table = torch.ones(3), torch.arange(6.0)
    kernel = sw.compile(step, (rows, table, torch.tensor([0.0])))
    assert kernel(rows, table, torch.tensor([2.0])) == 5
    with pytest.raises(sw.OutOfRangeError):
        kernel(rows, table, torch.tensor([2.0]))
    assert rows.tolist() == [3, 1, 1]


class _Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4, 2))
        self.position = 0

    def forward(self, x):
        self.rows[self.position] = x
        self.position += 1
        return self.rows.sum(0)


class _WithAView(_Counting):
    def __init__(self):
        super().__init__()
        self.first = self.rows[0]

    def forward(self, x):
        self.rows.add_(x)
        return self.first * 2


class _Growing(_Counting):
    def forward(self, x):
        self.rows = torch.cat((self.rows, x[None]))
        return self.rows.sum(0)


@pytest.mark.parametrize(
    ("kind", "message"),
    [(_Counting, "Python number 'position'"), (_WithAView, "stored view"), (_Growing, "shape")],
)
def test_state_that_a_kernel_cannot_keep_is_refused(kind, message):
    model = kind()
    with pytest.raises(sw.UnsupportedError, match=message):
        sw.compile(model, (torch.ones(2),))
    assert model.position == 0 and torch.equal(model.rows, torch.zeros(4, 2))
