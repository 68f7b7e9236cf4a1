import re
from dataclasses import replace
from random import Random

import pytest
import torch
from support.checks import assert_matches_float64, compile_with
from support.several import Several, faults_by_seed, faults_of
from support.strategies import draw_cpu_schedule
from support.uneven import uneven_faults_by_seed

import stridewise as sw
from stridewise.core.artifact import Options
from stridewise.passes.kernels.gemm.nest import nest_of
from stridewise.passes.signatures.conv import DIRECTIONS
from stridewise.passes.targets.cpu.heuristics import choose_cpu_schedule
from stridewise.passes.targets.cpu.slicing import batch_slice, can_slice
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.check.convolutions import draw_signature
from stridewise.runtime_bench.tuning.candidates import problems_in


def test_any_signature_matches_float64():
    """scripts/stress.py goes on from here."""
    assert not faults_by_seed("cpu", range(30))


@pytest.mark.parametrize(
    ("winograd", "taps", "stride", "lane"),
    [
        *((0, 0, 0, lane) for lane in range(3)),
        *((2, 3, 1, 1), (4, 3, 1, 0), (2, 5, 1, 0), (2, 7, 1, 1)),
        *((4, 3, 2, 0), (2, 4, 2, 1), (4, 7, 2, 0)),
    ],
)
def test_every_algorithm_and_lane_axis_matches_float64(winograd, taps, stride, lane):
    random, target = Random(f"{winograd} {lane}"), resolve_target("cpu")
    shape = {"taps": taps, "stride": stride, "dilation": int(stride > 1)}

    def draw(direction):
        """Again, if its padding makes it causal, which rules out Winograd."""
        signature = draw_signature(random, direction=direction, **shape)
        (problem,) = problems_in(sw.export(signature), target, Options())
        return draw(direction) if winograd and not nest_of(problem).winograd_axes else signature

    signatures = list(map(draw, DIRECTIONS * (1 if taps > 3 else 2)))
    kernel = compile_with(
        Several(signatures), target, lambda p: draw_cpu_schedule(random, p, target, winograd, lane)
    )
    assert not faults_of(signatures, kernel)
    algorithms = [re.match("[a-z]+", d.schedule)[0] for d in kernel.dispatches if d.schedule]
    assert algorithms == ["winograd" if winograd else "direct"] * len(signatures)


@pytest.mark.parametrize(
    ("cpu", "fma"),
    [
        ("x86-64-v3", r"vfmadd\w+ps\s.*%ymm"),
        ("skylake-avx512", r"vfmadd\w+ps\s.*%zmm"),
        ("neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
)
def test_kernels_use_vector_fmas_of_the_targets_width(cpu, fma):
    signature = sw.ConvSignature((1, 64, 14, 14), (64, 64, 3, 3), stride=2, layout="NHWC")
    kernel = sw.compile(signature, target=f"cpu:{cpu}")
    listing = kernel.artifact.manifest.listings[kernel.dispatches[-1].name]
    assert len(re.findall(fma, listing.assembly)) >= 12


@pytest.mark.skipif(not resolve_target("cpu").has_bf16_dot, reason="needs AVX512-BF16")
def test_pairs_of_bf16_match_float64():
    random, target = Random(0), resolve_target("cpu")
    fields = {"dtypes": ["bfloat16"], "channels": (2, (3, 6, 19, 20))}
    signatures = [draw_signature(random, direction=each, **fields) for each in DIRECTIONS * 3]
    kernel = compile_with(
        Several(signatures), target, lambda p: draw_cpu_schedule(random, p, target, paired=True)
    )
    assert not faults_of(signatures, kernel)
    assert sum("paired" in (each.schedule or "") for each in kernel.dispatches) > 6


def test_bf16_takes_dot_products_where_the_target_has_them():
    signature = sw.ConvSignature((1, 64, 14, 14), (64, 64, 1, 1), dtype="bfloat16", layout="NHWC")
    kernel = sw.compile(signature, target="cpu:cooperlake")
    listing = kernel.artifact.manifest.listings[kernel.dispatches[-1].name]
    assert listing.assembly.count("vdpbf16ps") >= 12


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_large_kernel_fills_64_cores(direction):
    target = replace(resolve_target("cpu"), cores=64)
    signature = sw.ConvSignature((8, 256, 28, 28), (256, 256, 3, 3), padding=1, direction=direction)
    (problem,) = problems_in(sw.export(signature), target, Options())
    assert choose_cpu_schedule(problem, target, True).workgroups >= 64


def test_direct_kernels_confine_a_nan_to_the_outputs_that_read_it():
    signature = sw.ConvSignature((1, 64, 16, 16), (64, 64, 3, 3), padding=1, layout="NHWC")
    x, w = signature.sample_args()
    x[0, 3, 5, 6] = torch.nan
    y = sw.compile(signature, winograd=False)(x, w)
    assert torch.equal(y.isnan(), signature.reference(x, w)[0].isnan())


def test_a_block_of_one_element_can_be_costed():
    fields = {"padding": ((0, 1),), "transposed": True, "direction": "weight_grad"}
    assert_matches_float64(sw.ConvSignature((3, 19, 6), (19, 1, 1), dtype="float16", **fields))


def test_half_types_accumulate_in_f32():
    signature = sw.ConvSignature((1, 4096, 1, 1), (8, 4096, 1, 1), dtype=torch.bfloat16)
    x, w = (torch.ones_like(arg) for arg in signature.sample_args())
    assert sw.compile(signature)(x, w).unique().tolist() == [4096]


@pytest.mark.parametrize(("winograd", "dtype"), [(0, "bfloat16"), (4, "float32")])
def test_a_weight_gradient_in_slices_copies_nothing_more(winograd, dtype):
    target = resolve_target("cpu")
    signature = sw.ConvSignature(
        (6, 9, 8, 6), (19, 9, 3, 3), padding=1, dtype=dtype, layout="NHWC", direction="weight_grad"
    )

    def sliced(problem):
        assert can_slice(problem, 3)
        schedule = draw_cpu_schedule(Random(0), batch_slice(problem, 3), target, winograd)
        placements = ("packed", "staged", schedule.placements[2])
        return replace(schedule, placements=placements, splits=1, workgroups=1, slices=3)

    kernel = assert_matches_float64(signature, compile_with(signature, target, sliced))
    assert [d.name.startswith("conv_dw") for d in kernel.dispatches] == [False, True] * 3


def test_under_winograd_an_error_is_bounded_by_the_results_own_window():
    """scripts/stress.py --uneven goes on from here."""
    assert not uneven_faults_by_seed("cpu", range(12))
