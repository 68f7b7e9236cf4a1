import copy

import pytest
import torch
from support.checks import run_python
from torch import nn

import stridewise as sw
from stridewise.dynamo.recording import recorded_calls

CL = torch.channels_last


def strictly(model, dynamic=None, **options):
    options = {"strict": True, **options}
    return torch.compile(model, backend="stridewise", dynamic=dynamic, options=options)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_stride=True)


class Named(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x)


def classifier():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(4, 6, 1, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 2),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, CL], ids=["nchw", "nhwc"])
def test_training_follows_eager(layout):
    ours = classifier().to(memory_format=layout)
    eager = copy.deepcopy(ours)
    compiled = strictly(ours)
    for _ in range(2):
        images = torch.randn(2, 3, 8, 8).contiguous(memory_format=layout)
        with recorded_calls() as calls:
            for model in (compiled, eager):
                model.zero_grad()
                model(images).square().sum().backward()
                torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert [call.kernel.name for call in calls] == ["forward", "backward"]
        assert_same([p.grad for p in ours.parameters()], [p.grad for p in eager.parameters()])
        assert_same(ours.state_dict(), eager.state_dict())


@torch.no_grad()
def test_inference_sees_new_weights_and_leaves_torch_no_arithmetic():
    model = classifier()[:3].eval().to(memory_format=CL)
    compiled, images = strictly(Named(model)), torch.randn(2, 3, 6, 5)
    assert_same(compiled(images), model(images))
    model[0].weight.mul_(2)
    model[1].running_mean.normal_()
    with torch.profiler.profile() as profiler, recorded_calls() as calls:
        result = compiled(images)
    assert_same(result, model(images))
    ops = {event.name for event in profiler.events() if event.name.startswith("aten::")}
    assert not [op for op in ops if any(word in op for word in ("conv", "norm", "relu", "copy"))]
    (call,) = calls
    assert any((d.module or "").startswith("body.") for d in call.kernel.dispatches)
    assert "forward" in str(sw.profile(call.kernel, call.args))


def test_each_batch_size_trains_with_the_same_kernels():
    conv = nn.Conv2d(2, 3, 3)

    def model(x):
        return conv(x).view(x.shape[0], 3, 4), x.shape[0] + 1

    compiled, kernels = strictly(model, dynamic=True), []
    for batch in (5, 7, 5, 0):
        x = torch.randn(batch, 2, 4, 4, requires_grad=True)
        with recorded_calls() as calls:
            outcomes = [
                (y, count, torch.autograd.grad(y.square().sum(), (x, *conv.parameters())))
                for y, count in (compiled(x), model(x))
            ]
        assert_same(*outcomes)
        kernels.append([each.name for call in calls for each in call.kernel.dispatches])
    assert kernels[0] == kernels[1] == kernels[2] != []


def test_an_empty_batch_trains_through_pooling():
    model, x = classifier().eval(), torch.randn(0, 3, 8, 8, requires_grad=True)
    sources = (x, *model.parameters())
    ours, eager = (torch.autograd.grad(m(x).sum(), sources) for m in (strictly(model), model))
    torch.testing.assert_close(ours, eager)


def test_results_alias_as_in_eager():
    def model(x):
        y = x * 2
        return y, y.t()[1:], y.clone(), x, x[0], None, y[:1].expand(5, 4)

    x = torch.randn(3, 4)
    results = strictly(model)(x)
    assert_same(results, model(x))
    y, view, clone, same, row, _, expanded = (
        result if result is None else result.untyped_storage().data_ptr() for result in results
    )
    assert y == view == expanded != clone
    assert same == row == x.data_ptr()


def test_arguments_change_in_place():
    def model(x, y):
        x[1:].mul_(y[1:])
        return x.add_(1).sum(0)

    x, y = torch.randn(3, 4), torch.randn(3, 4)
    twin = x.clone()
    assert_same((strictly(model)(x, y), x), (model(twin, y), twin))


def test_a_graph_break_gives_two_graphs():
    def model(x):
        y = x.sin() * torch.tensor([1.0, 2.0, 3.0])
        torch._dynamo.graph_break()
        return y + x

    x = torch.randn(3)
    with torch.inference_mode(), recorded_calls() as calls:
        assert_same(strictly(model)(x), model(x))
    assert len(calls) == 2


def test_a_changing_float_is_seen():
    compiled, x = strictly(lambda x, scale: x * scale), torch.randn(3)
    for scale in (2.0, 3.0, 4.0):
        assert_same(compiled(x, scale), x * scale)


@pytest.mark.vulkan
def test_the_target_option_trains_on_vulkan():
    conv, x = nn.Conv2d(2, 3, 3), torch.randn(2, 2, 5, 5)
    with recorded_calls() as calls:
        outcomes = [
            torch.autograd.grad(model(x).square().sum(), list(conv.parameters()))
            for model in (strictly(conv, target="vulkan", winograd=False), conv)
        ]
    assert_same(*outcomes)
    assert [call.kernel.target.partition(":")[0] for call in calls] == ["vulkan", "vulkan"]
    assert not calls[0].kernel.artifact.manifest.options.winograd


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
def test_tensors_on_a_gpu_choose_its_target():
    conv, x = nn.Conv2d(2, 3, 3).double(), torch.randn(2, 2, 5, 5).double()
    expected = conv(x).float().cuda()
    with recorded_calls() as calls:
        assert_same(strictly(conv.float().cuda())(x.float().cuda()), expected)
    assert calls[0].kernel.target.startswith(("cuda", "rocm"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"strikt": True}}, "unknown option 'strikt'"),
        ({"options": {"strict": "no"}}, "'strict' must be a bool"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_wrong_settings_are_errors(settings, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend="stridewise", **settings)(torch.ones(2))


def test_torch_finds_the_backend_without_an_import():
    done = run_python(
        "import torch\n"
        "print(torch.compile(lambda x: x + 1, backend='stridewise')(torch.ones(2)).tolist())"
    )
    assert (done.stdout, done.returncode) == ("[2.0, 2.0]\n", 0), done.stderr


@pytest.mark.usefixtures("own_cache", "workers_in_this_process")
@torch.no_grad()
def test_a_graph_is_tuned_once_and_then_unasked(caplog):
    model, x = nn.Conv2d(2, 2, 1), torch.randn(1, 2, 3, 3)
    for options in {"tune": 1}, {}:
        torch.compiler.reset()
        with caplog.at_level("INFO", "stridewise"):
            assert_same(strictly(model, **options)(x), model(x))
    assert caplog.text.count("1 of 1 schedules are tuned") == 2
    assert caplog.text.count(" tried") == 1


def test_attention_has_eagers_gradients_and_a_forward_pass_of_one_kernel():
    def attend(query, key, value, mask):
        attention = nn.functional.scaled_dot_product_attention
        return (
            attention(query, key, value, mask, scale=0.3, enable_gqa=True),
            attention(query[:, :2], key, value, is_causal=True),
        )

    tensors = [torch.randn(2, heads, 9, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.randn(9, 9).index_fill(0, torch.tensor(3), -torch.inf)
    with recorded_calls() as calls:
        results = [function(*tensors, mask) for function in (strictly(attend), attend)]
    gradients = [torch.autograd.grad([y.sin().sum() for y in ys], tensors) for ys in results]
    for got, expected in (results, gradients):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    names = [dispatch.name.split("_")[0] for dispatch in calls[0].kernel.dispatches]
    assert names.count("attention") == 2 and "matmul" not in names
