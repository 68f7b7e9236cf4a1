"""Whole graphs through every pass, against torch in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.random_graphs import graph_faults_by_seed
from torch import nn

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.passes.compiler.driver import build
from stridewise.passes.compiler.stock.copy_before_updates import CopyBeforeUpdates
from stridewise.passes.targets.registry import resolve_target
from stridewise.passes.transforms.base import Compilation
from stridewise.runtime_bench.measure.verification import verify

TARGETS = ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan)]


class Graph(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*self.layers, *args)


def compiled(graph, *args, target="cpu"):
    kernel = sw.compile(graph.eval(), args, target=target)
    with torch.no_grad():
        expected = copy.deepcopy(graph).double()(*(arg.double() for arg in args))
    assert verify(kernel(*args), expected).fault is None
    return kernel


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def batch_norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in layer.weight, layer.bias, layer.running_mean, layer.running_var:
        tensor.data.uniform_(0.5, 2)
    return layer


@pytest.mark.parametrize("target", TARGETS)
def test_every_activation_fuses(target):
    activations = [F.relu, F.relu6, F.silu, F.gelu, F.hardswish, torch.sigmoid, nn.GELU("tanh")]
    layers = [nn.Linear(3, 9) for _ in activations]
    graph = Graph(
        lambda *each: [f(layer(each[-1])) for f, layer in zip(activations, each)], *layers
    )
    x = randn(2, 5, 3) * torch.tensor([0.1, 1, 4, 30, 300]).view(5, 1)
    assert len(compiled(graph, x, target=target).dispatches) == len(activations)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_padded_residual_block_is_one_launch(dtype):
    def block(conv, norm, x):
        return [F.relu(norm(conv(F.pad(x, (0, 1, 1, 0)))) + x)]

    graph = Graph(block, nn.Conv2d(9, 9, 2), batch_norm(9)).to(dtype)
    x = randn(2, 9, 5, 6).to(dtype, memory_format=torch.channels_last)
    assert [dispatch.kind for dispatch in compiled(graph, x).dispatches] == ["compute"]


def test_ops_with_axes_follow_their_layout():
    def graph(conv, x, gate):
        y = F.pad(conv(x), (1, 0, 0, 2, 1, 1), value=0.5)
        y = torch.cat([y[:, 1:4] * gate, y.flip(2), y.transpose(2, 3)], 1).softmax(-3)
        return [y.mean((0, 3)), y.amax(1, keepdim=True) + y, y.var(2), y.permute(3, 1, 0, 2).sum(1)]

    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    compiled(Graph(graph, nn.Conv2d(3, 5, 1)), x, randn(3, 1, 6))


@pytest.mark.parametrize("target", TARGETS)
def test_pooling_needs_no_copy_in_either_layout(target):
    def pools(*images):
        return [
            pooled
            for x in images
            for pooled in (
                F.max_pool2d(x, 3, 2, 1),
                F.max_pool2d(x, (2, 3), (3, 1), dilation=(2, 1), ceil_mode=True),
                F.avg_pool2d(x, 3, 2, 1),
                F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            )
        ]

    x = randn(2, 11, 8, 7)
    x[0, 0, 3, 3] = torch.nan if target == "cpu" else 0
    kernel = compiled(
        Graph(pools), x, x.contiguous(memory_format=torch.channels_last), target=target
    )
    assert [dispatch.name[:5] for dispatch in kernel.dispatches] == ["pool_"] * 8


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_gradient_of_a_maximum_breaks_ties_as_torch_does(layout):
    def pools(x):
        return F.max_pool2d(x, 3, 2, 1).square().sum() + F.max_pool2d(x, 2, 4, dilation=2).sum()

    x = randn(2, 11, 8, 7).round().contiguous(memory_format=layout).requires_grad_()
    ours = torch.compile(pools, backend="stridewise", options={"strict": True}, dynamic=False)
    assert torch.equal(*(torch.autograd.grad(f(x), x)[0] for f in (ours, pools)))


@pytest.mark.parametrize("target", TARGETS)
def test_batched_products_absorb_their_transposes(target):
    graph = Graph(
        lambda a, b: [(a.transpose(0, 1) @ b.transpose(1, 2)).permute(2, 0, 1).contiguous()]
    )
    kernel = compiled(graph, randn(19, 3, 10), randn(3, 21, 10), target=target)
    assert all(d.name.startswith(("matmul", "pack")) for d in kernel.dispatches)


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_take_slices_and_parts_of_a_concatenation_at_odd_offsets(target):
    def graph(conv, head, x):
        rows = torch.cat([head, conv(x[1:]).flatten()]).cos()
        return [rows, torch.cat([head, x.flatten().exp()])]

    kernel = compiled(Graph(graph, nn.Conv1d(3, 8, 3)), randn(1), randn(4, 3, 19), target=target)
    # The slice, each `head`, and on a GPU the convolution's result. The rest is written in place.
    # Those that are independent share launches.
    copies = [dispatch.name.split("_")[0] for dispatch in kernel.dispatches].count("copy")
    assert copies <= 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("missed", [False, True], ids=["copied by the pass", "missed by the pass"])
def test_an_update_of_a_clone_leaves_arguments_and_weights_alone(
    target, missed, monkeypatch, own_cache
):
    if missed:
        monkeypatch.setattr(CopyBeforeUpdates, "apply", lambda *_: None)

    def graph(layer, strided, rows, filled):
        results = [tensor.clone() for tensor in (strided, rows, filled, layer.weight)]
        results[0][1::2] = 7
        results[1][2:] = layer.weight.sin()
        results[2][:1] = 0
        results[3][1] += layer.bias.sum() + rows.new_ones(())
        return results

    args = [randn(4, 16) for _ in range(3)]
    model = Graph(graph, nn.Linear(16, 2))
    kernel = compiled(model, *args, target=target)
    assert all(torch.equal(arg, randn(4, 16)) for arg in args)
    torch.testing.assert_close(kernel(*args), model(*args))


@pytest.mark.parametrize("target", TARGETS)
def test_an_update_spoils_no_earlier_read(target):
    def shifted(x, rows):
        changed = x.clone()
        changed[rows:] = x[:-rows].cos()
        return changed

    def graph(conv, x, image):
        joined = torch.cat([image.tanh(), image], 3)
        padded, changed = F.pad(conv(joined), (0, 0, 1, 1)), joined.clone()
        changed[:1] = joined[:1].cos()
        twice = shifted(shifted(x @ x, 16), 32)
        return [changed, torch.cat([padded.tanh(), padded], 1), twice, shifted(x @ x, 1)]

    model = Graph(graph, nn.ConvTranspose2d(1, 3, 2, bias=False))
    compiled(model, randn(48, 48) / 7, randn(2, 1, 5, 7), target=target)


def test_a_tensor_that_is_filled_piece_by_piece_is_copied_once():
    def graph(x):
        filled = x.clone()
        filled[:1], filled[1:3], filled[5:7] = x[7].sin(), 2, x[6]
        return [filled]

    kernel = compiled(Graph(graph), randn(8, 16))
    assert [each.name.rpartition("_")[0] for each in kernel.dispatches].count("copy_128") == 1


@pytest.mark.vulkan
def test_a_reduction_over_channels_and_the_op_fused_behind_it():
    def graph(x):
        return [x.softmax(1), x * x.cos().sum(1, keepdim=True), x.sin().sum() / x.exp().sum()]

    compiled(Graph(graph), randn(2, 3, 10), target="vulkan")


@pytest.mark.vulkan
def test_the_copy_before_an_update_can_fuse_behind_a_reduction():
    graph = Graph(lambda x: [(x * x.mean(1, keepdim=True).sigmoid()).sort(0).values])
    compiled(graph, randn(3, 16), target="vulkan")


@pytest.mark.parametrize("target", TARGETS)
def test_random_graphs(target):
    """scripts/stress.py --graphs goes on from here."""
    assert graph_faults_by_seed(target, range(3)) == {}


def test_weights_may_stand_in_a_list():
    table = nn.Linear(5, 4)
    table.register_buffer("picks", torch.tensor([3, 0, 3]))

    def graph(table, x):
        return [x[:, table.picks], table.weight[table.picks] + x[0], torch.cat([table.weight, x])]

    compiled(Graph(graph, table), randn(2, 5))


def test_a_reduction_of_a_scalar():
    def graph(x):
        return [x.amax(0) + x.sum(-1), x.softmax(0), x.log_softmax(-1), x.var(0, correction=0)]

    compiled(Graph(graph), randn())


def test_an_op_that_iree_would_compute_wrongly_is_refused():
    bags, picks = nn.EmbeddingBag(4, 3, mode="sum"), torch.tensor([[0, 1], [3, 1]])
    with pytest.raises(sw.UnsupportedError, match="embedding_bag"):
        sw.compile(Graph(lambda bags, i, w: bags(i, None, w), bags), (picks, randn(2, 2)))


def test_a_linear_layer_on_a_transposed_input_has_one_copy_of_its_weights():
    kernel = compiled(Graph(lambda layer, x: [layer(x.mT)], nn.Linear(9, 5)), randn(3, 9, 7))
    assert any(dispatch.name.startswith("matmul_21x9_9x5_") for dispatch in kernel.dispatches)


@pytest.mark.parametrize("target", TARGETS)
def test_resizing_needs_no_copy_in_either_layout(target):
    def resized(*images):
        ways = [{"size": (13, 5)}, {"size": (1, 6)}, {"scale_factor": (1.7, 0.55)}]
        ways += [{"scale_factor": (1.05, 2)}, {"scale_factor": (1.05, 1.1)}]
        ways += [way | {"align_corners": True} for way in ways[:3]]
        ways = [way | {"mode": "bilinear"} for way in ways] + [{"scale_factor": (2, 3)}]
        return [F.interpolate(x, **way) for x in images for way in ways]

    x = randn(2, 11, 8, 6)
    kernel = compiled(
        Graph(resized), x, x.contiguous(memory_format=torch.channels_last), target=target
    )
    assert {dispatch.name[:7] for dispatch in kernel.dispatches} == {"resize_"}


@pytest.mark.parametrize("target", TARGETS)
def test_nearest_resizing_picks_the_elements_that_torch_picks(target):
    def graph(x):
        resized = F.interpolate(x, (8, 5)), F.interpolate(x, scale_factor=(1.7, 0.6))
        return [*resized, F.interpolate(x[0], 8), F.interpolate(x[None], (3, 8, 28))]

    compiled(Graph(graph), randn(1, 2, 14, 14), target=target)


def test_ops_that_iree_lacks_are_decomposed():
    def graph(x):
        return [
            F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
            F.adaptive_max_pool2d(x, (2, 3)),
            x.roll((3, -7, 0), (2, 3, 1)),
            x.roll(5),
            x.mT.roll(0, 1).view(-1),
        ]

    compiled(Graph(graph), randn(2, 3, 8, 6))


def test_a_window_far_beyond_the_image_needs_no_padded_copy():
    kernel = compiled(Graph(lambda x: [F.avg_pool2d(x, 1280, ceil_mode=True)]), randn(2, 3, 7, 7))
    assert [dispatch.name[:5] for dispatch in kernel.dispatches] == ["pool_"]


def test_a_program_that_could_only_fail_is_refused_when_it_compiles():
    program = sw.export(Graph(lambda f, x: f(x), nn.AdaptiveMaxPool2d(5)), (randn(1, 2, 12, 12),))
    with pytest.raises(sw.CompileError, match=r"cannot lower layers\.0"):
        build(program, Compilation(resolve_target("cpu"), Options(stock=True)))
