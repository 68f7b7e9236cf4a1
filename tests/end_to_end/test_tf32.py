import pytest
import torch
from support.checks import invoke

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.dynamo.recording import recorded_calls
from stridewise.runtime_bench.devices.torch_switches import torch_switched_like, torch_tf32_settings
from stridewise.runtime_bench.measure.verification import verify
from stridewise.runtime_bench.runtime.precision import uses_tf32

pytestmark = pytest.mark.usefixtures("workers_in_this_process")

WORDS = "conv -n 1 -c 32 -H 8 -W 8 -k 32 -y 1 -x 1 -F 1 -I NHWC -f NHWC -O NHWC"
SIGNATURE = sw.ConvSignature((1, 32, 8, 8), (32, 32, 1, 1), layout="NHWC")
cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def torchs_defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = True
    matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def allowed(kernel):
    options = kernel.artifact.manifest.options
    return options.tf32_convs, options.tf32_matmuls


def test_it_is_off_unless_asked_for():
    exact, rounded = (
        sw.profile(sw.compile(SIGNATURE, device="cuda-sim", **asked)).cases[0]
        for asked in ({}, {"tf32": True})
    )
    assert (exact.status, exact.tf32, rounded.status, rounded.tf32) == ("ok", False, "ok", True)
    assert exact.error < 2e-5 < rounded.error < 2e-3


def test_only_f32_results_of_a_kernel_that_uses_it_get_its_bound():
    exact = torch.linspace(1, 2, 100, dtype=torch.float64)
    near, far = exact * 1.001, exact * 1.003
    assert not verify([near.float()], [exact], tf32=True).fault
    assert verify([near.float()], [exact]).fault
    assert verify([far.float()], [exact], tf32=True).fault
    assert verify([near], [exact], tf32=True).fault
    depthwise = sw.ConvSignature((1, 4, 6, 6), (4, 1, 3, 3), groups=4)
    assert not uses_tf32(sw.compile(depthwise, target="cuda:sm_80", tf32=True).artifact)
    halves = invoke("run", WORDS, "--dtype", "f16", "--tf32", "--device", "cuda-sim").stdout
    assert "1 ok" in halves and "TF32" not in halves


def test_it_changes_nothing_on_the_cpu(tmp_path):
    assert allowed(sw.compile(SIGNATURE, tf32=True)) == (False, False)
    invoke("run", WORDS, "--tf32", "--seconds", 0, "--output", tmp_path / "run.swp")
    profile = sw.Profile.load(tmp_path / "run.swp")
    assert "--tf32" not in profile.environment.options and not profile.cases[0].tf32


def test_bundles_and_sweeps_keep_it(tmp_path):
    first, second, plain, run = (tmp_path / n for n in ("1.swb", "2.swb", "3.swb", "run.swp"))
    invoke("compile", WORDS, "--target", "cuda:sm_90", "--tf32", "--output", first)
    invoke("compile", first, "--output", second)
    assert uses_tf32(sw.load(second).artifact)
    assert (
        "ok, TF32" in invoke("run", first, "--target", "cuda:sm_80", "--device", "cuda-sim").stdout
    )
    sw.compile(SIGNATURE, target="cuda:sm_90").save(plain)
    words = "run", plain, "--device", "cuda-sim", "--output", run
    assert "ok, TF32" in invoke(*words, "--tf32").stdout
    assert "--tf32" in sw.Profile.load(run).environment.options
    assert "another workload or options" in invoke(*words).stderr


def test_opt_takes_it():
    exported = invoke("export", WORDS).stdout
    words = "opt", "-", "--target", "cuda:sm_80"
    assert "tf32" in invoke(*words, "--tf32", input=exported).stdout
    assert "tf32" not in invoke(*words, input=exported).stdout


def test_torch_compile_follows_each_switch_whenever_it_changes():
    torch.compiler.reset()
    compiled = torch.compile(torch.mm, backend="stridewise", options={"device": "cuda-sim"})
    a, b = torch.randn(2, 32, 32)

    def call():
        with recorded_calls() as calls:
            result = compiled(a, b)
        return allowed(calls[0].kernel), torch.allclose(result, a @ b, atol=1e-4)

    assert call() == ((True, False), True)
    cudnn.conv.fp32_precision = "ieee"
    assert call() == ((False, False), True)
    matmul.allow_tf32 = True
    assert call() == ((False, True), False)


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(cudnn, "allow_tf32", False),
        lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(matmul, "fp32_precision", "tf32"),
    ],
    ids=["defaults", "medium", "old flag", "new for convs", "new for matmuls"],
)
@pytest.mark.parametrize("on", [False, True])
def test_torch_is_switched_like_us_and_then_left_as_it_was(choose, on):
    def old(read):
        try:
            return read()
        except RuntimeError:
            return "mixed"

    def state():
        flags = lambda: cudnn.allow_tf32, lambda: matmul.allow_tf32
        news = (each.fp32_precision for each in (cudnn.conv, cudnn.rnn, matmul))
        return [*map(old, flags), old(torch.get_float32_matmul_precision), *news]

    choose()
    before = state()
    with torch_switched_like(Options(tf32_convs=on, tf32_matmuls=on)):
        assert torch_tf32_settings() == (on, on)
        assert "mixed" in before or state()[:2] == [on, on]
    assert state() == before
