"""The kernels run on the simulated card, which also raises on a race or a stray address."""

import math

import pytest
import torch
from support.checks import assert_matches_float64
from support.several import Several, faults_of
from support.tensor_cores import Fused, compile_for, tensor_core_faults_by_seed

import stridewise as sw
from stridewise.passes.targets.cuda import gemm_launches
from stridewise.passes.targets.cuda.heuristics import is_valid
from stridewise.passes.targets.cuda.ptx import PtxBuilder
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule
from stridewise.passes.targets.gpu import builder
from stridewise.runtime_bench.devices.cuda import launcher

DIRECTIONS = ("forward", "input_grad", "weight_grad")
ON_HOPPER = {"target": "cuda:sm_90", "device": "cuda-sim"}


def layer(channels=64, features=72, taps=3, side=9, **fields):
    fields = {"padding": taps // 2, "dtype": "float16", "layout": "NHWC", **fields}
    return sw.ConvSignature((2, channels, side, side), (features, channels, taps, taps), **fields)


def assert_right_under(schedule, signatures):
    def checked(problem, target):
        assert is_valid(problem, target, schedule)
        return schedule

    target = "cuda:sm_90" if schedule.unit == "wgmma" else "cuda:sm_80"
    kernel = compile_for(Several(signatures), target, checked)
    assert not faults_of(signatures, kernel)
    return kernel


@pytest.mark.parametrize(("arch", "first"), [("sm_80", 0), ("sm_90", 6), ("sm_90", 12)])
def test_any_product_matches_float64_under_any_schedule(arch, first):
    assert not tensor_core_faults_by_seed(f"cuda:{arch}", range(first, first + 6))


@pytest.mark.parametrize(
    ("schedule", "dtype"),
    [
        (TensorCoreSchedule("wgmma", (192, 40), (12, 1), 4, overlap=True), "float16"),
        (TensorCoreSchedule("wgmma", (128, 80), (4, 1), 2, swap=True), "bfloat16"),
        (TensorCoreSchedule("wgmma", (64, 72), (4, 1), 3), "float32"),
        (TensorCoreSchedule("mma.sync", (32, 32), (2, 2), 2, swap=True), "float32"),
    ],
    ids=str,
)
def test_each_unit_reads_its_operands_in_both_orders(schedule, dtype):
    assert_right_under(schedule, [layer(dtype=dtype, direction=each) for each in DIRECTIONS])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_fragments_are_loaded_without_bank_conflicts(dtype):
    signatures = [layer(64, 64, dtype=dtype, direction=each) for each in DIRECTIONS[1:]]
    kernel = assert_right_under(TensorCoreSchedule("mma.sync", (64, 64), (2, 2), 3), signatures)
    assert [each.bank_conflicts for each in kernel.session.counters] == [0, 0]


@pytest.mark.parametrize(
    "schedule",
    [
        TensorCoreSchedule("wgmma", (64, 48), (4, 1), 4, overlap=True, swap=True, halo=1),
        TensorCoreSchedule("mma.sync", (128, 32), (4, 1), 3, halo=2),
    ],
    ids=str,
)
def test_a_halo_serves_dilations_phases_and_several_lines_of_channels(schedule):
    forward = layer(128, 24, padding=(1, 3), dilation=(1, 2))
    phased = layer(24, 128, taps=6, stride=2, direction="input_grad")
    assert_right_under(schedule, [forward, phased])


@pytest.mark.parametrize("step", ["fence_async_proxy", "await_copies", "barrier"])
def test_the_simulated_card_would_notice_a_missing_step_of_the_pipeline(monkeypatch, step):
    monkeypatch.setattr(PtxBuilder, step, lambda *_: None)
    with pytest.raises(sw.SimulationError, match="PTX line"):
        assert_right_under(TensorCoreSchedule("wgmma", (64, 72), (4, 1), 3), [layer()])


def test_the_epilogue_follows_the_sum_of_the_splits():
    schedule = TensorCoreSchedule("wgmma", (64, 64), (4, 1), 3, splits=11)
    kernel = assert_right_under(schedule, [Fused(layer(192, 35, side=5, bias=True), torch.relu)])
    assert [dispatch.name[:4] for dispatch in kernel.dispatches] == ["conv", "sum_"]


@pytest.mark.parametrize(("unit", "sharers"), [("wgmma", 0), ("wgmma", 4), ("mma.sync", 3)])
def test_a_persistent_grid_takes_every_block_once(unit, sharers):
    schedule = TensorCoreSchedule(unit, (64, 64), (4, 1), 3, persistent=4, sharers=sharers)
    kernel = assert_right_under(schedule, [Fused(layer(bias=True), torch.relu)])
    assert len(kernel.dispatches) == 1 + bool(sharers)


def test_the_simulated_card_would_notice_a_launch_that_does_not_wait(monkeypatch):
    monkeypatch.setattr(builder, "has_dependent_launch", lambda _: False)
    monkeypatch.setattr(launcher, "_WAIT", b"")
    with pytest.raises(sw.SimulationError, match="before griddepcontrol"):
        assert_right_under(TensorCoreSchedule("wgmma", (64, 72), (4, 1), 3), [layer(35)])


def test_offsets_of_64_bits_give_the_same(monkeypatch):
    def as_if_huge(threads, workgroups, _, scalars):
        return PtxBuilder(threads, workgroups, 2**31, scalars)

    monkeypatch.setattr(gemm_launches, "PtxBuilder", as_if_huge)
    schedule = TensorCoreSchedule("wgmma", (64, 64), (4, 1), 2, splits=2)
    assert_right_under(schedule, [layer(35, side=12, direction=each) for each in DIRECTIONS[::2]])


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_nan_reaches_only_the_outputs_that_read_it(layout):
    """Three channels are padded to four, and seven taps to eight."""
    stem = layer(3, 16, taps=7, side=20, stride=2, layout=layout)
    x, w = stem.sample_args()
    x[1, 2, 9, 10] = math.nan
    (expected,) = stem.reference(x, w)
    assert 0 < expected.isnan().sum() < expected.numel() / 4
    assert torch.equal(sw.compile(stem, **ON_HOPPER)(x, w).isnan(), expected.isnan())


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90"])
def test_tf32_rounds_its_factors_where_truncating_would_shrink_the_result(target):
    signature = layer(dtype="float32")
    x, w = (tensor.abs() for tensor in signature.sample_args())
    y = sw.compile(signature, target=target, device="cuda-sim", tf32=True)(x, w)
    errors = y / signature.reference(x, w)[0] - 1
    assert errors.abs().max() > 2e-5
    assert errors.mean().abs() < 2e-5


def test_a_frozen_filter_is_packed_once_when_the_model_loads():
    model = torch.nn.Conv2d(16, 24, 3, padding=1).half()
    x = torch.randn(1, 16, 8, 8).half().contiguous(memory_format=torch.channels_last)
    kernel = sw.compile(model, (x,), **ON_HOPPER)
    assert [dispatch.kind for dispatch in kernel.dispatches] == ["compute"]
    torch.testing.assert_close(kernel(x).float(), model.float()(x.float()), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("arch", "unit"), [("sm_90", "wgmma"), ("sm_120", "mma.sync")])
def test_a_linear_layers_weight_gradient_is_split_and_right(arch, unit):
    signature = sw.MatmulSignature((64, 2048), (2048, 96), dtype="float16", input_layout="10")
    kernel = assert_matches_float64(signature, target=f"cuda:{arch}", device="cuda-sim")
    product, total = kernel.dispatches
    assert product.schedule.startswith(unit)
    assert total.name.startswith("sum_splits")
