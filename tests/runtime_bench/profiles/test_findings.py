import json
from dataclasses import replace

import pytest
from support.checks import invoke
from support.made_up import CEILINGS, ENVIRONMENT, case, kernel, timing

import stridewise as sw
from stridewise.core.artifact import Dispatch
from stridewise.passes.targets.cuda.targets import cuda_target
from stridewise.runtime_bench.profiles.ceilings import Point
from stridewise.runtime_bench.profiles.comparison import compare
from stridewise.runtime_bench.profiles.findings import finding_for
from stridewise.runtime_bench.profiles.occupancy import occupancy_of
from stridewise.runtime_bench.profiles.results import Timing


@pytest.mark.parametrize(
    ("share", "assembly", "verdict"),
    [
        (0.9, None, "bound by memory"),
        (0.07, None, "below both roofs"),
        (0.07, "vaddss xmm0\n" * 9 + "vmulps zmm1", "scalar code"),
        (0.07, "vaddss xmm0\nvfmadd231ps zmm1", "below both roofs"),
        (1.5, None, "above the roof"),
    ],
)
def test_only_a_kernel_near_a_roof_is_bound_by_it(share, assembly, verdict):
    row = kernel("sum", 1, flops=2**20, bytes=2**24)
    roof = CEILINGS.roof_of(row.dispatch)
    row = replace(row, roof=roof, timing=timing(roof.least_us / share))
    assert finding_for(row, assembly).verdict == verdict


def test_matrix_kernels_have_a_roof_of_their_own():
    product = Dispatch(
        "k", "compute", flops=2**40, bytes=2**20, resources={"matrix_instructions": 4}
    )
    assert CEILINGS.roof_of(product) is None
    roof = replace(CEILINGS, matrix_gflops=2000).roof_of(product)
    assert (roof.peak_gflops, roof.name) == (2000, "matrix")
    assert CEILINGS.roof_of(replace(product, schedule="wgmma 128x128")).peak_gflops == 16 * 200


@pytest.mark.parametrize(
    ("registers", "shared", "workgroups", "expected"),
    [
        (32, 0, 10**4, (1, None)),
        (128, 0, 10**4, (0.25, "registers")),
        (32, 100_000, 10**4, (0.25, "shared memory")),
        (32, 0, 66, (0.0625, "grid")),
    ],
)
def test_occupancy_names_its_limit(registers, shared, workgroups, expected):
    needs = {"registers": registers, "shared_memory_bytes": shared, "workgroup_size": 256}
    dispatch = Dispatch("k", "compute", resources=needs, grid=(workgroups, 1, 1))
    found = occupancy_of(dispatch, cuda_target("sm_90"))
    assert (found.fraction, found.limit) == expected


def test_report_opens_a_bundle(tmp_path):
    bundle = tmp_path / "tiny.swb"
    invoke("compile", "samples/tiny.py:build", "--target", "rocm:gfx942", "--output", bundle)
    assert "limited by" in invoke("report", bundle).stdout
    (model,) = json.loads(invoke("report", bundle, "--json").stdout)["cases"]
    (conv,) = (each for each in model["kernels"] if each["schedule"])
    assert (conv["module"], conv["module_class"], conv["occupancy_limit"]) == (
        "0",
        "Conv2d",
        "grid",
    )
    assert conv["grid"] and 0 < conv["occupancy"] < 1 and not model["verified"]


def test_a_probe_with_holes_is_doubted():
    assert CEILINGS.doubt is None
    holed = [Point(2**n, rate) for n, rate in enumerate([400, 9, 200, 25], 16)]
    assert "falls and then rises" in replace(CEILINGS, read_gbps=holed).doubt
    falling = [Point(2**n, wait) for n, wait in enumerate([1, 40, 4, 90], 12)]
    assert "latency" in replace(CEILINGS, latency_ns=falling).doubt


def test_a_wide_spread_is_warned_of():
    wild = case(timings={"direct": timing(100), "eager": Timing(((100, 150, 300, 900, 2000),))})
    assert "ok, noisy" in (table := str(sw.Profile(ENVIRONMENT, [wild]))) and "Warning" in table
    assert "Warning" not in str(sw.Profile(ENVIRONMENT, [case()]))


def test_unverified_and_untimed_are_said_so():
    rows = (kernel("conv", 90), kernel("pack", 0.01, "copy"), kernel("copy", None, "copy"))
    model = case(op="model", error=None, kernels=rows, arena_bytes=1, intermediate_bytes=1)
    table = str(sw.Profile(ENVIRONMENT, [model]))
    assert "1 case: 1 unverified." in table and "copies were not all timed" in table


@pytest.mark.parametrize(
    ("slower", "machine", "fails"), [(1.4, 1, True), (1.4, 1.4, False), (2, None, True)]
)
def test_an_edit_that_slows_torch_too_is_no_drift(slower, machine, fails):
    def profile(factor, machine):
        rows = (kernel("conv", 90, flops=round(1000 * factor)),)
        fields = {"op": "model", "kernels": rows, "yardstick": machine and timing(50 * machine)}
        return sw.Profile(ENVIRONMENT, [case("net", 100 * factor, 200 * factor, **fields)])

    comparison = compare(profile(1, 1), profile(slower, machine))
    assert bool(comparison.failures(15)) == fails
    assert "may not be the same model" in comparison.warnings[0]
