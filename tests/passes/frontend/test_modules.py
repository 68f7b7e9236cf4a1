import json
import os
import threading
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import stridewise as sw
from stridewise.formats.bundle import contents, read_artifact, write_archive
from stridewise.passes.frontend.trees import Tree, describe_tree, tensors_in

Pair = namedtuple("Pair", "first second")


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(4).bfloat16())
        self.table = nn.Parameter(torch.randn(5, 4))
        self.register_buffer("shift", torch.randn(4), persistent=False)

    def forward(self, x, more, scale, *, mask, absent=None):
        y = x * scale + self.shift + self.bias + self.table[more["ids"]]
        empty = more["empty"] + 1
        return {
            "twice": Pair(y, y),
            "given": [x, self.table, None, 3],
            "other": (mask & (y > 0), more["ids"] + 1, empty),
        }


def example():
    more = {"ids": torch.randint(5, (3,)), "empty": torch.ones(0, 4)}
    return (torch.randn(3, 4), more, 2.0), {"mask": torch.rand(3, 4) > 0.5, "absent": None}


def assert_same(got, expected):
    for ours, theirs in zip(*map(pytree.tree_leaves, (got, expected)), strict=True):
        torch.testing.assert_close(ours, theirs)


@pytest.fixture(scope="module")
def compiled():
    model = Awkward()
    return model, sw.compile(model, *example())


def test_nested_arguments_and_results(compiled):
    model, fast = compiled
    args, kwargs = example()
    result = fast(*args, **dict(reversed(kwargs.items())))
    assert_same(result, model(*args, **kwargs))
    assert result["twice"].second.shape == (3, 4)
    args, kwargs = example()
    assert fast(*args, **kwargs, out=result) is result
    assert_same(result, model(*args, **kwargs))


def test_a_constant_argument_cannot_change(compiled):
    (x, more, _), kwargs = example()
    with pytest.raises(sw.InvalidValueError, match=r"args\[2\] was compiled as 2.0, but is 3.0"):
        compiled[1](x, more, 3.0, **kwargs)
    with pytest.raises(sw.InvalidValueError, match="kwargs must have the keys"):
        compiled[1](x, more, 2.0)


def test_the_reference_is_of_the_weights_that_were_frozen(compiled, tmp_path):
    model, fast = compiled
    before = model.table.data
    model.table.data = before + 1
    fast.save(tmp_path / "model.swb")
    (live,) = sw.profile(fast, *example()).cases
    model.table.data = before
    (loaded,) = sw.profile(sw.load(tmp_path / "model.swb")).cases
    assert live.speed_against("eager")
    assert (live.status, loaded.status) == ("ok", "ok")
    assert 0 < loaded.error < 1e-6


def test_large_members_are_read_late_even_from_a_deleted_bundle(compiled, tmp_path):
    source = os.urandom(5 * 2**20)
    write_archive(tmp_path / "big.swb", [replace(compiled[1].artifact, source=source)])
    artifact = read_artifact(tmp_path / "big.swb", 0)
    (tmp_path / "big.swb").unlink()
    assert callable(artifact.source)
    assert contents(artifact.source) == source


def test_a_result_reads_the_same_where_its_class_is_unknown():
    class Output(dict):
        """Registered as transformers registers a ModelOutput."""

    pytree.register_pytree_node(
        Output,
        lambda output: (list(output.values()), list(output)),
        lambda values, keys: Output(zip(keys, values)),
        serialized_type_name="tests.Output",
    )
    logits = torch.ones(2)
    leaves, spec = pytree.tree_flatten(Output(logits=logits))
    text = describe_tree(spec, leaves)
    assert isinstance(Tree(text).nest(leaves), Output)
    assert "tests.Output" in json.loads(text)["torch"]
    result = Tree(text.replace("tests.Output", "absent.Output")).nest(leaves)
    assert result.logits is result["logits"] is result[0] is tensors_in(result)[0] is logits


def test_dropout_in_training_mode_is_refused():
    with pytest.raises(sw.UnsupportedError, match=r"\.eval\(\)"):
        sw.export(nn.Dropout(), (torch.randn(3, 4),))


def test_compiling_copies_neither_the_module_nor_its_weights(monkeypatch):
    class Unique(torch.nn.Conv2d):
        def __deepcopy__(self, memo):
            raise AssertionError("copied")

    conv, x = Unique(4, 4, 3).to(memory_format=torch.channels_last), torch.randn(1, 4, 5, 5)
    conv.lock = threading.Lock()
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "__deepcopy__", None)
        kernel = sw.compile(conv, (x,))
    expected = conv(x)
    conv.weight.data.zero_()
    frozen = kernel.model.module()
    assert torch.equal(frozen(x)[0], expected)
    assert frozen.inner.weight.stride() == conv.weight.stride()
