"""Needs a real GPU. `stridewise check` covers far more kernels."""

import pytest
import torch

import stridewise as sw
from stridewise.runtime_bench.measure.profiling import check
from stridewise.runtime_bench.runtime.array_kernel import ArrayKernel

pytestmark = pytest.mark.gpu

SIGNATURE = sw.ConvSignature((8, 32, 28, 28), (64, 32, 3, 3), padding=1, layout="NHWC")


def assert_verified(signature, kernel):
    """The shared helper imports the compiler, which a machine with a GPU may lack."""
    assert check(kernel, signature, signature.sample_args()).fault is None, signature


@pytest.fixture
def compiler():
    pytest.importorskip("iree.compiler")


@pytest.mark.parametrize("direction", ["forward", "input_grad", "weight_grad"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("layout", "groups"), [("NHWC", 1), ("NCHW", 1), ("NHWC", 32)])
def test_convolutions(compiler, direction, dtype, layout, groups):
    shapes = (8, 32, 28, 28), (64, 32 // groups, 3, 3)
    settings = {"groups": groups, "dtype": dtype, "layout": layout, "direction": direction}
    signature = sw.ConvSignature(*shapes, stride=2, padding=1, **settings)
    assert_verified(signature, sw.compile(signature, target="auto"))


def test_tensors_are_shared_and_ordered_with_torchs_stream(compiler):
    kernel = sw.compile(SIGNATURE, target="auto")
    if kernel.session.torch_device.type != "cuda":
        pytest.skip("torch has no tensors on this GPU")
    x, w = SIGNATURE.sample_args()
    expected = kernel(x, w)
    assert expected.is_cpu
    with torch.cuda.stream(torch.cuda.Stream()):
        x, w, out = x.cuda(), w.cuda(), torch.empty_like(expected, device="cuda")
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**8)
        late.copy_(x)
        torch.cuda.reset_peak_memory_stats()
        kernel(late, w, out=out)
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        assert torch.equal(out.cpu(), expected)


def test_a_profile_has_a_time_for_each_kernel(compiler):
    (case,) = sw.profile(sw.compile(SIGNATURE, target="auto")).cases
    assert case.status == "ok"
    assert all(k.median_us > 0 for k in case.kernels if k.dispatch.kind == "compute")


@pytest.fixture
def cuda(compiler):
    if not (torch.version.cuda and torch.cuda.is_available()):
        pytest.skip("it needs NVIDIA's GPU")


def test_numbers_on_the_host_do_not_break_a_capture(cuda):
    scale, x = torch.tensor(0.5), torch.randn(64, device="cuda")
    options = {"strict": True}
    fast = torch.compile(
        lambda x: x * torch.tensor(2.5) + scale, backend="stridewise", options=options
    )
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x * 2.5 + 0.5)


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_fused_cells_train_as_in_eager(cuda, kind):
    cell, x = kind(8, 16).cuda(), torch.randn(4, 8, device="cuda")
    fast = torch.compile(cell, backend="stridewise", options={"strict": True})
    ours, eagers = (torch.autograd.grad(f(x)[0].sum(), cell.parameters()) for f in (fast, cell))
    torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-5)


def test_a_bundle_runs_through_the_driver_alone(cuda):
    kernel, args = sw.compile(SIGNATURE, target="cuda"), SIGNATURE.sample_args()
    result = ArrayKernel(kernel.artifact)(*(each.numpy() for each in args))
    assert torch.equal(torch.from_numpy(result), kernel(*args))
