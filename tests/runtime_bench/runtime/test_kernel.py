from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checks import assert_matches_float64, run_python

import stridewise as sw

SIGNATURE = sw.ConvSignature((2, 32, 20, 20), (32, 32, 3, 3), padding=1, layout="NHWC")


@pytest.fixture(scope="module")
def kernel():
    return assert_matches_float64(SIGNATURE)


def test_the_result_has_the_output_layout(kernel):
    assert kernel(*SIGNATURE.sample_args()).is_contiguous(memory_format=torch.channels_last)


def test_out_allocates_and_copies_nothing(kernel):
    args = SIGNATURE.sample_args()
    expected = kernel(*args)
    y = torch.zeros_like(expected)
    with torch.profiler.profile(profile_memory=True) as trace:
        assert kernel(*args, out=y) is y
    assert torch.equal(y, expected)
    assert not [e.name for e in trace.events() if e.cpu_memory_usage or "copy" in e.name]


def unaligned(x):
    storage = torch.empty(x.numel() + 1)[1:]
    return storage.as_strided(x.shape, x.stride()).copy_(x)


@pytest.mark.parametrize(
    "disguise",
    [
        torch.Tensor.contiguous,
        unaligned,
        lambda x: torch.cat([x, x], 3)[..., :20],
        lambda x: x.clone().requires_grad_(),
    ],
)
def test_any_strides_give_the_same_answer(kernel, disguise):
    x, w = SIGNATURE.sample_args()
    expected = kernel(x, w)
    assert torch.equal(kernel(disguise(x), w), expected)
    assert torch.equal(kernel(x, w, out=disguise(torch.zeros_like(expected))), expected)


def test_an_expanded_input_and_an_out_that_is_the_input(kernel):
    x, w = SIGNATURE.sample_args()
    expanded = x[:1].expand_as(x)
    assert torch.equal(kernel(expanded, w), kernel(expanded.clone(), w))
    expected = kernel(x, w)
    assert torch.equal(kernel(x, w, out=x), expected)


def test_wrong_tensors_are_named(kernel):
    x, w = SIGNATURE.sample_args()
    with pytest.raises(sw.InvalidValueError, match=r"'w' has shape \(32, 3, 3, 32\)(?s:.*)permute"):
        kernel(x, w.permute(0, 2, 3, 1))
    with pytest.raises(sw.InvalidValueError, match=r"'x' has dtype float64.*float32"):
        kernel(x.double(), w)
    with pytest.raises(sw.InvalidValueError, match="must be a tensor"):
        kernel(x.numpy(), w)
    with pytest.raises(sw.InvalidValueError, match="got 1 positional"):
        kernel(x)
    with pytest.raises(sw.InvalidValueError, match=r"out \(y\) has shape"):
        kernel(x, w, out=w)


def test_threads_share_a_kernel(kernel):
    cases = [SIGNATURE.sample_args(seed) for seed in range(8)]
    expected = [kernel(*args) for args in cases]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda args: kernel(*args), cases * 20))
    assert all(map(torch.equal, results, expected * 20))


@pytest.mark.parametrize("device", ["local-sync", "local-task"])
def test_iree_drivers_run_the_same_binary(device):
    assert_matches_float64(SIGNATURE, device=device)


@pytest.mark.parametrize("direction", ["forward", "input_grad", "weight_grad"])
def test_an_empty_batch(direction):
    signature = sw.ConvSignature((0, 3, 6, 5), (4, 3, 3, 3), layout="NHWC", direction=direction)
    result = sw.compile(signature)(*signature.sample_args())
    assert result.shape == signature.results[0].shape
    assert not result.any()


def test_a_saved_kernel_loads(kernel, tmp_path):
    kernel.save(tmp_path / "conv.swb")
    assert_matches_float64(SIGNATURE, sw.load(tmp_path / "conv.swb"))


def test_exit_is_silent_whatever_is_alive():
    done = run_python("""
import stridewise as sw
signature = sw.ConvSignature((2, 32, 20, 20), (32, 32, 3, 3), padding=1, layout="NHWC")
args = signature.sample_args()
kernels = [sw.compile(signature, device=device) for device in ("cpu", "local-task")]
results = [kernel(*args) for kernel in kernels]
kernels.append(kernels)
""")
    assert (done.returncode, done.stderr) == (0, "")
