import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.checks import invoke

import stridewise as sw
from stridewise.passes.targets.cuda.targets import cuda_target
from stridewise.runtime_bench.devices.registry import find_target, present_gpu
from stridewise.runtime_bench.devices.simulated import simulated_iree
from stridewise.runtime_bench.devices.simulated.simulated_gpu import SimulatedGpu

SIGNATURE = sw.ConvSignature((1, 8, 6, 6), (16, 8, 3, 3), padding=1)
ARGS = SIGNATURE.sample_args()
(EXPECTED,) = SIGNATURE.reference(*ARGS)


@pytest.fixture(scope="module")
def kernel():
    return sw.compile(SIGNATURE, target="cuda:sm_80", device="cuda-sim")


def is_right(kernel):
    return torch.allclose(kernel(*ARGS).double(), EXPECTED, atol=1e-4)


def edited(kernel, old, new):
    """The binary holds its PTX as text."""
    assert old in kernel.artifact.binary
    binary = kernel.artifact.binary.replace(old, new.ljust(len(old)))
    return sw.Kernel(replace(kernel.artifact, binary=binary), "cuda-sim")


def described_as(kernel, **facts):
    manifest = replace(kernel.artifact.manifest, **facts)
    return sw.Kernel(replace(kernel.artifact, manifest=manifest), "cuda-sim")


def test_a_profile_has_counters_and_no_times(kernel):
    profile = sw.profile(kernel)
    (case,) = profile.cases
    assert (case.status, case.median_us, case.timings) == ("ok", None, {})
    assert 0 < case.error < 2e-5
    assert case.kernels[-1].counters.global_bytes >= case.bytes
    assert str(profile).startswith("simulated sm_80, cuda:sm_80, not timed")


def test_buffers_are_aligned_as_on_a_card():
    x = torch.randn(4096)
    kernel = sw.compile(torch.nn.ReLU(), (x,), device="cuda-sim")
    for _ in range(4):
        (launch,) = sw.profile(kernel).cases[0].kernels
        assert (launch.counters.global_bytes, launch.counters.global_sectors) == (32768, 1024)


def test_it_is_sm_90_unasked_and_is_never_taken_for_a_card(kernel):
    assert is_right(kernel)
    for name in None, "cuda", "auto":
        assert find_target(name, "cuda-sim").name == "cuda:sm_90"
    assert "simulated sm_90" in invoke("devices").stdout
    if not torch.cuda.is_available():
        assert present_gpu("cuda", None) is None
        with pytest.raises(OSError, match="libcuda"):
            ctypes.CDLL("libcuda.so", os.RTLD_NOLOAD)


def test_a_race_names_its_kernel_and_leaves_the_device_usable(kernel):
    with pytest.raises(sw.SimulationError, match=kernel.dispatches[0].name):
        edited(kernel, b"bar.sync \t0;", b"")(*ARGS)
    assert is_right(kernel)


def test_what_a_kernel_does_not_write_is_nan(kernel):
    assert is_right(kernel)
    assert edited(kernel, b"st.global", b"ret; //")(*ARGS).isnan().all()


def test_an_access_is_stray_once_it_leaves_its_operand(kernel):
    (dispatch,) = kernel.dispatches
    *read, written = dispatch.operands
    shorter = replace(dispatch, operands=(*read, replace(written, shape=(1, 15, 6, 6))))
    with pytest.raises(sw.SimulationError, match=r"st\.global"):
        described_as(kernel, dispatches=(shorter,))(*ARGS)


def test_a_load_that_llvm_widened_past_a_tensor_is_not_stray():
    settings = {"stride": (3, 1), "padding": 1, "dilation": (1, 2), "dtype": torch.bfloat16}
    layouts = {"layout": "NHWC", "weight_layout": "HCWN"}
    signature = sw.ConvSignature((1, 3, 6, 2), (1, 3, 2, 1), **settings, **layouts)
    kernel = sw.compile(signature, device="cuda-sim")
    assert signature.arguments[1].nbytes == 12 and b"ld.global.nc.v4.b32" in kernel.artifact.binary
    assert sw.profile(kernel).cases[0].status == "ok"


def test_a_block_may_not_exceed_the_kernels_own_bound(kernel):
    threads = kernel.dispatches[0].resources["workgroup_size"]
    with pytest.raises(sw.SimulationError, match="more than the 8 threads"):
        edited(kernel, b".maxntid %d" % threads, b".maxntid 8")(*ARGS)


def test_a_binary_for_a_later_card_does_not_load(kernel):
    with pytest.raises(sw.DeviceError, match="PTX for sm_80 does not run on sm_75"):
        described_as(kernel, target=cuda_target("sm_75"))(*ARGS)
    assert is_right(kernel)


@pytest.mark.parametrize(
    ("ptx", "runs_on"),
    [("sm_90", [90, 100, 103, 120]), ("sm_90a", [90]), ("sm_100f", [100, 103])],
)
def test_which_cards_run_which_ptx(ptx, runs_on):
    for number in 89, 90, 100, 103, 120:
        card = SimulatedGpu(cuda_target(f"sm_{number}"))
        if number in runs_on:
            card.check_module(f".target {ptx}\n")
        else:
            with pytest.raises(sw.DeviceError):
                card.check_module(f".target {ptx}\n")


def test_launch_limits():
    card = SimulatedGpu(cuda_target("sm_86"))
    ptx = ".version 7.6\n.target sm_80\n.address_size 64\n.visible .entry idle()\n{\nret;\n}\n"
    idle, one = card.function(ptx, "idle"), (1, 1, 1)
    for grid, block, shared, complaint in [
        ((1, 65536, 1), one, 0, "the grid"),
        ((0, 1, 1), one, 0, "the grid"),
        (one, (1, 1, 65), 0, "the block"),
        (one, (64, 32, 1), 0, "1024 threads"),
        (one, one, 49153, "was allowed 49152"),
    ]:
        with pytest.raises(sw.SimulationError, match=f"(?s)idle.*{complaint}|{complaint}.*idle"):
            card.launch(idle, grid, block, shared, [])
    with pytest.raises(sw.DeviceError, match="sm_86 has 101376"):
        card.allow_shared_memory(idle, 101377)
    card.allow_shared_memory(idle, 101376)
    card.launch(idle, one, one, 101376, [])


def test_a_model_with_work_at_load_copies_and_a_shared_kernel():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv1d(4, 4, 3, padding=1), torch.nn.BatchNorm1d(4)
            self.scale = torch.nn.Parameter(torch.randn(4, 9))

        def forward(self, x):
            y = self.conv(self.conv(x).tanh()).tanh() * self.scale.softmax(-1)
            return torch.cat([x, torch.nn.functional.pad(self.norm(y), (0, 0, 1, 0))], 1)

    model = sw.compile(Model().eval(), (torch.randn(1, 4, 9),), device="cuda-sim")
    assert b"__init" in model.artifact.binary
    (case,) = sw.profile(model).cases
    assert case.status == "ok" and case.error < 1e-5
    for launch in case.kernels:
        assert (launch.counters is None) == (launch.dispatch.name in ("copy", "fill"))


def test_a_reorder_takes_new_sizes_in_each_call():
    for tables in 2, 5:
        lengths, requests = torch.arange(3 * tables, dtype=torch.int32), torch.tensor([0, 1, 3])
        moved = sw.ops.reorder_batched_ad_lengths(lengths, requests, 3, device="cuda-sim")
        parts = lengths[:tables].view(tables, 1), lengths[tables:].view(tables, 2)
        assert moved.tolist() == torch.cat(parts, 1).flatten().tolist()


def test_threads_and_a_forked_child(kernel):
    others = [sw.Kernel(kernel.artifact, "cuda-sim") for _ in range(3)]
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, [kernel, kernel, *others]))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not is_right(kernel))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert is_right(kernel)


def test_ctrl_c_ends_a_simulated_call(kernel, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SimulatedGpu, "launch", interrupted)
        kernel(*ARGS)
    assert is_right(kernel)


def test_an_interrupted_call_through_iree_does_not_answer_the_next(kernel, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CUDA_LAUNCHER", "iree")
    kernel = sw.Kernel(kernel.artifact, "cuda-sim")
    assert is_right(kernel)
    os.kill(simulated_iree._child.worker._process.pid, signal.SIGSTOP)
    main = threading.main_thread().ident
    threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGUSR1)).start()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel(-ARGS[0], ARGS[1])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert is_right(kernel)


@pytest.mark.parametrize("launcher", ["stream", "iree"])
def test_a_bundle_needs_no_tools_and_ignores_a_real_driver(kernel, tmp_path, launcher):
    kernel.save(tmp_path / "conv.swb")
    # Opening this one would fail.
    (tmp_path / "libcuda.so").write_text("the real driver")
    script = (
        "import sys; sys.modules['iree.compiler'] = None\n"
        "import stridewise as sw\n"
        "kernel = sw.load(sys.argv[1], device='cuda-sim')\n"
        "print(sw.profile(kernel).cases[0].status)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "conv.swb"],
        env=os.environ
        | {"PATH": "", "LD_LIBRARY_PATH": str(tmp_path), "STRIDEWISE_CUDA_LAUNCHER": launcher},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", "")


def test_what_needs_a_clock_refuses_it():
    for words in ("tune", "conv", "-n", "1"), ("probe",):
        done = invoke(*words, "--device", "cuda-sim")
        assert done.exit_code == 2 and "needs a clock" in done.stderr
    with pytest.raises(sw.InvalidValueError, match="needs a clock"):
        sw.tune(SIGNATURE, device="cuda-sim")
