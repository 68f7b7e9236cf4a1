import json
from dataclasses import replace

import pytest
import torch
from support.checks import invoke
from support.made_up import CEILINGS

import stridewise as sw
from stridewise.core.artifact import Dispatch, Options
from stridewise.core.probing import MATRIX
from stridewise.machine import cpu_name
from stridewise.passes.compiler.standalone import compile_probes
from stridewise.passes.kernels.gemm.least_work import least_bytes, least_flops
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.measure.cache_levels import implied_caches, implied_line
from stridewise.runtime_bench.measure.known_ceilings import known_ceilings, remember
from stridewise.runtime_bench.profiles.ceilings import Ceilings, Point, ceilings_in
from stridewise.runtime_bench.tuning.discovery import tasks_in


def problem_of(*shapes, **fields):
    return tasks_in(sw.ConvSignature(*shapes, **fields), 1, find_target("cpu"), Options())[
        0
    ].problem


def test_caches_end_where_latency_rises_most():
    nanoseconds = [1.2, 1.2, 1.2, 1.3, 3.7, 3.7, 3.9, 6, 12, 15, 16, 17, 30, 90, 110]
    curve = [Point(4096 << n, value) for n, value in enumerate(nanoseconds)]
    assert implied_caches(curve) == (2**15, 2**19, 2**24)
    assert implied_caches(curve[:4]) == ()


def test_the_line_is_the_stripe_at_which_latency_falls():
    stripes = [Point(8 << n, value) for n, value in enumerate([3.0, 3.3, 4.4, 2.0, 2.1])]
    assert (implied_line(stripes), implied_line(stripes[:3])) == (64, None)


def test_a_roof_takes_the_bandwidth_of_its_working_set():
    small, large = (Dispatch("k", "compute", flops=4 * n, bytes=n) for n in (2**15, 2**30))
    assert (CEILINGS.roof_of(small).bound, CEILINGS.roof_of(small).gbps) == ("compute", 400)
    assert CEILINGS.roof_of(large).bound == "memory"
    assert CEILINGS.roof_of(large).least_us == pytest.approx(2**30 / 30e3)
    assert CEILINGS.roof_of(Dispatch("k", "compute", flops=8)) is None


def test_only_unavoidable_work_counts():
    padded = problem_of((1, 1, 2, 2), (1, 1, 3, 3), padding=1)
    assert (padded.flops, least_flops(padded, 0)) == (2 * 36, 2 * 16)
    dense = problem_of((1, 8, 10, 10), (8, 8, 3, 3))
    assert (least_flops(dense, 0), least_flops(dense, 4)) == (dense.flops, dense.flops // 4)
    assert least_bytes(problem_of((1, 1, 8, 8), (1, 1, 1, 1), stride=2)) == 4 * (16 + 1 + 16)


@pytest.mark.parametrize("target", ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan)])
def test_probed_ceilings_reach_later_profiles(target, own_cache, tmp_path, monkeypatch):
    # Other tests keep the machine busy.
    monkeypatch.setattr(Ceilings, "doubt", None)
    monkeypatch.setattr("stridewise.runtime_bench.measure.probes._VISITS", 1)
    assert invoke("probe", "--target", target, "--output", tmp_path / "probes.swb").exit_code == 0
    probed = json.loads(invoke("probe", tmp_path / "probes.swb", "--json").stdout)
    assert min(probed["peak_gflops"], probed["dram_gbps"], probed["launch_us"]) > 0
    assert (probed["shared_gbps"] is None) == (target == "cpu")
    profile = sw.profile(sw.compile(sw.MatmulSignature((8, 8), (8, 8)), target=target))
    assert ceilings_in(profile.extras, profile.environment.device).measured == probed["measured"]
    assert profile.cases[0].kernels[0].roof.peak_gflops == probed["peak_gflops"]
    assert " roof" in str(profile)


def test_a_senseless_probe_is_not_kept(own_cache):
    told, cpu = [], find_target("cpu")
    sound = replace(CEILINGS, device=cpu_name(), threads=torch.get_num_threads())
    remember(replace(sound, launch_us=8000), told.append)
    assert known_ceilings(cpu, None, told.append) is None and "is not kept" in told[0]
    remember(sound, told.append)
    assert known_ceilings(cpu, None, told.append) == sound


def test_the_matrix_probe_does_the_work_that_it_counts():
    small = replace(find_target("cuda:sm_90"), processors=1)
    (probe,) = (a for a in compile_probes(small) if a.manifest.name == MATRIX)
    kernel, turns = sw.Kernel(probe, "cuda-sim"), 3
    sums = kernel(torch.tensor([turns, 0, 0, 0], dtype=torch.int32), torch.ones(128).half())
    added = sums.view(32, -1) - torch.arange(32)[:, None]
    assert 2 * added.sum() == turns * kernel.dispatches[0].flops
