"""The portable kernels. Vulkan stands in for the targets that share their source."""

from random import Random

import pytest
from support.checks import compile_with
from support.matrix_emulation import emulated
from support.several import Several, faults_by_seed, faults_of
from support.strategies import draw_gpu_schedule

import stridewise as sw
from stridewise.passes.signatures.conv import DIRECTIONS
from stridewise.passes.targets.gpu.matrix_units import UNITS
from stridewise.passes.targets.gpu.schedule import GemmSchedule
from stridewise.runtime_bench.check.convolutions import draw_signature
from stridewise.runtime_bench.devices.registry import present_gpu


@pytest.mark.vulkan
def test_any_signature_matches_float64():
    assert not faults_by_seed("vulkan", range(16))


@pytest.mark.vulkan
@pytest.mark.parametrize("generator", ["fma", "direct"])
def test_both_generators_match_float64(generator):
    random, target = Random(generator), present_gpu("vulkan", None)
    signatures = [draw_signature(random, direction=direction) for direction in DIRECTIONS]
    kernel = compile_with(
        Several(signatures), target, lambda p: draw_gpu_schedule(random, p, target, generator)
    )
    assert not faults_of(signatures, kernel)


@pytest.mark.vulkan
@pytest.mark.parametrize("unit", ["mfma", "wmma", "wmma12"])
def test_matrix_kernels_match_float64_with_the_instruction_emulated(monkeypatch, unit):
    monkeypatch.setitem(UNITS, unit, emulated(UNITS[unit], "float16"))
    settings = {"padding": 1, "bias": True, "dtype": "float16"}
    signatures = [
        sw.ConvSignature((2, 20, 9), (35, 20, 3), direction=each, **settings) for each in DIRECTIONS
    ]
    schedule = GemmSchedule(block=(32, 32), tile=(32, 16), depth=16, unit=unit)
    kernel = compile_with(Several(signatures), present_gpu("vulkan", None), lambda _: schedule)
    assert sum(unit in (each.schedule or "") for each in kernel.dispatches) == len(DIRECTIONS)
    assert not faults_of(signatures, kernel)


def test_narrow_groups_match_float64_on_the_simulated_cards_matrix_units():
    settings = {"groups": 3, "stride": 2, "padding": 1, "dtype": "float16"}
    signatures = [
        sw.ConvSignature((2, 27, 19), (30, 9, 3), direction=each, **settings) for each in DIRECTIONS
    ]
    kernel = sw.compile(Several(signatures), target="cuda:sm_80", device="cuda-sim")
    assert sum("gemm mma.sync" in (each.schedule or "") for each in kernel.dispatches) == 3
    assert not faults_of(signatures, kernel)


@pytest.mark.parametrize(
    ("target", "dtype", "fields"),
    [
        ("cuda:sm_80", "float16", {"layout": "NHWC"}),
        ("cuda:sm_90", "bfloat16", {"layout": "NHWC", "transposed": True}),
        ("rocm:gfx942", "bfloat16", {"layout": "NHWC"}),
        ("rocm:gfx942", "float16", {"layout": "NCHW"}),
        ("rocm:gfx1100", "bfloat16", {"layout": "NCHW"}),
    ],
)
def test_half_types_take_the_matrix_units_in_one_launch(target, dtype, fields):
    signature = sw.ConvSignature(
        (64, 64, 28, 28), (64, 64, 3, 3), stride=2, padding=1, bias=True, dtype=dtype, **fields
    )
    (dispatch,) = sw.compile(signature, target=target).dispatches
    assert dispatch.resources["matrix_instructions"] > 0
    assert not dispatch.resources.get("spill_bytes")


@pytest.mark.parametrize("target", ["vulkan:ampere", "rocm:gfx908", "rocm:gfx950", "rocm:gfx1201"])
def test_halves_compile_to_each_targets_matrix_instruction(target):
    signature = sw.ConvSignature((2, 64, 9, 9), (64, 16, 3, 3), groups=4, dtype="float16")
    (dispatch,) = sw.compile(signature, target=target).dispatches
    assert dispatch.resources["matrix_instructions"] > 0


def test_a_depthwise_filter_is_transposed_so_that_its_loads_coalesce():
    settings = {"groups": 32, "padding": 1, "dtype": "float16", "layout": "NHWC"}
    signatures = [
        sw.ConvSignature((1, 32, 32, 33), (32, 1, 3, 3), direction=each, **settings)
        for each in DIRECTIONS
    ]
    kernel = sw.compile(Several(signatures), device="cuda-sim")
    assert not faults_of(signatures, kernel)
    assert sum(each.name.startswith("transpose") for each in kernel.dispatches) == 2


def test_depthwise_halves_whose_channels_do_not_fill_a_warp():
    settings = {"groups": 144, "padding": 2, "dtype": "float16", "layout": "NHWC"}
    signatures = [
        sw.ConvSignature((2, 144, 5, 15), (144, 1, 3, 5), direction=each, **settings)
        for each in DIRECTIONS
    ]
    assert not faults_of(signatures, sw.compile(Several(signatures), device="cuda-sim"))
