"""Needs a real GPU. Runs the bundle of `benchmarks/gpu_suite.py build` too, if there is one."""

from pathlib import Path

import pytest
import torch

import stridewise as sw
from stridewise.errors import DeviceError
from stridewise.passes.archive import read_artifact, read_index
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.runtime_bench.devices.registry import device_name
from stridewise.runtime_bench.measure.profiling import check

pytestmark = pytest.mark.gpu

BUNDLES = sorted(Path(__file__).parents[3].glob("gpu-suite-*.swb"))
SIGNATURE = sw.ConvSignature((8, 32, 28, 28), (64, 32, 3, 3), padding=1, layout="NHWC")


def assert_verified(signature, kernel):
    """The shared helper imports the compiler, which a machine with a GPU may lack."""
    assert check(kernel, signature, signature.sample_args()).fault is None, signature


@pytest.fixture
def compiler():
    pytest.importorskip("iree.compiler")


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: path.stem)
def test_every_case_of_a_prebuilt_suite(bundle):
    try:
        device_name(read_artifact(bundle, 0).manifest.target, None)
    except DeviceError as error:
        pytest.skip(str(error))
    for entry in read_index(bundle):
        kernel = sw.load(bundle, case=entry.name)
        assert_verified(signature_from_json(entry.signature), kernel)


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
