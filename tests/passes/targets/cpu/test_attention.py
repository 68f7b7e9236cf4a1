"""Attention as one launch, against torch in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.checks import Function

import stridewise as sw
from stridewise.runtime_bench.measure.verification import verify


class Graph(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def checked(function, *args, target="cpu"):
    """The first word of each launch's name."""
    kernel = sw.compile(Graph(function), args, target=target)
    expected = function(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    assert verify(kernel(*args), expected).fault is None
    return [dispatch.name.split("_")[0] for dispatch in kernel.dispatches]


def operands(*batch, queries=19, keys=83, depth=10, values=13):
    torch.manual_seed(0)
    shapes = (queries, depth), (keys, depth), (keys, values)
    return [torch.randn(*batch, *shape) for shape in shapes]


def written_out(query, key, value, mask=0):
    return (query @ key.mT / 3 + mask).softmax(-1) @ value


def test_heads_are_read_and_written_where_they_lie():
    def heads(*tensors):
        split = (tensor.view(2, -1, 3, 8).transpose(1, 2) for tensor in tensors)
        return [F.scaled_dot_product_attention(*split).transpose(1, 2).flatten(2) * 2]

    names = checked(heads, *operands(2, queries=211, keys=150, depth=24, values=24))
    assert names == ["attention", "elementwise"]


def test_a_view_of_the_result_holds_as_it_does_in_eager():
    def flattened(*tensors):
        split = (tensor.transpose(1, 2) for tensor in tensors)
        return [
            F.scaled_dot_product_attention(*tensors).view(-1),
            F.scaled_dot_product_attention(*split).transpose(1, 2).view(-1),
        ]

    assert checked(flattened, *operands(2, 9, keys=19, values=10)).count("attention") == 2


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[::2])
def test_any_layout_and_any_broadcast_mask(order):
    def each(query, key, value, *masks):
        return [written_out(query, key, value, mask) for mask in masks]

    masks = torch.randn(2, 19, 83), torch.randn(2, 1, 83), torch.randn(19, 1)
    layout = sw.Permutation(order)
    args = [
        layout.inverse()(layout(tensor).contiguous()) if tensor.dim() == 3 else tensor
        for tensor in (*operands(2), *masks)
    ]
    assert checked(each, *args) == ["attention"] * 3


def test_a_query_that_sees_no_key_gets_what_torch_gives_it():
    def both(query, key, value, mask):
        safe = F.scaled_dot_product_attention(query, key, value, mask)
        return [safe, written_out(query, key, value, mask)]

    query, key, value = operands(1, 2, values=10)
    query[0, 1, 7, 0] = torch.nan
    query[0, 0, 9] *= 300
    mask = torch.zeros(19, 83)
    mask[3], mask[4, :80], mask[5, 2:] = -torch.inf, -torch.inf, -torch.inf
    assert checked(both, query, key, value, mask) == ["attention"] * 2


def test_a_causal_mask_and_shared_heads_take_no_memory():
    def causal(query, key, value):
        lengths = (query, key[:, :, :100], value[:, :, :100]), (query[:, :, :70], key, value)
        return [
            F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True)
            for each in ((query, key, value), *lengths)
        ]

    query, key, value = operands(2, 4, queries=230, keys=230, values=10)
    names = checked(causal, query, key[:, :2].clone(), value[:, :2].clone())
    assert names == ["attention"] * 3


def test_blocks_that_a_mask_hides_are_skipped_unless_they_hold_a_nan():
    query, key, value = operands(4, queries=200, keys=200)
    query[1, 3, 0], key[2, 190, 1], value[3, 180, 2] = torch.nan, torch.inf, torch.nan
    mask = torch.full((200, 200), -torch.inf).triu(1)
    assert checked(lambda *args: [written_out(*args)], query, key, value, mask) == ["attention"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(dtype):
    def both(*tensors):
        causal = F.scaled_dot_product_attention(*tensors, is_causal=True)
        return [causal, (tensors[0] @ tensors[1].mT).softmax(-1) @ tensors[2]]

    args = [tensor.to(dtype) for tensor in operands(2, 2, values=10)]
    assert checked(both, *args).count("attention") == 2


def test_what_only_resembles_attention_is_left_alone():
    def others(query, key, value):
        weights = (query @ key.mT).softmax(-1)
        across = (query.sin() @ key.mT).softmax(-2)
        scores = query.cos() @ key.mT
        guarded = torch.where(scores > 0, torch.zeros_like(scores), scores.softmax(-1))
        return [weights, weights @ value, across @ value, guarded @ value]

    assert "attention" not in checked(others, *operands(2))


@pytest.mark.vulkan
def test_a_gpu_keeps_the_products_apart():
    names = checked(lambda *tensors: [written_out(*tensors)], *operands(2), target="vulkan")
    assert names.count("matmul") == 2


@pytest.mark.parametrize("packed", [False, True])
def test_queries_keys_and_values_are_one_product_that_is_read_in_place(packed):
    layers = torch.nn.ModuleList(torch.nn.Linear(24, n) for n in ([72] if packed else [24, 12, 12]))

    def attend(x):
        parts = layers[0](x).chunk(3, -1) if packed else (layer(x) for layer in layers)
        heads = [part.unflatten(-1, (-1, 6)).transpose(1, 2) for part in parts]
        result = F.scaled_dot_product_attention(*heads, enable_gqa=True)
        return result.transpose(1, 2).flatten(2)

    x = torch.randn(2, 19, 24)
    model = Function(attend)
    model.layers = layers
    kernel = sw.compile(model, (x,))
    torch.testing.assert_close(kernel(x), attend(x))
    assert [d.name.partition("_")[0] for d in kernel.dispatches] == ["matmul", "attention"]
