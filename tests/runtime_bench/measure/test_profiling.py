from dataclasses import replace

import stridewise as sw
from stridewise.runtime_bench.measure.jobs import Job, Settings
from stridewise.runtime_bench.measure.running import run_job
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

SIGNATURE = sw.ConvSignature((2, 4, 6, 6), (4, 4, 3, 3), padding=1)


def test_ways_alternate_and_warm_up_is_left_out():
    log = []
    calls = {way: lambda way=way: log.append(way) for way in "ab"}
    timings = time_in_rounds(calls, Effort(seconds=0, rounds=3), pause=False)
    assert "".join(log) == "aaabbb" + "aabb" * 2
    assert [len(timing.samples) for timing in timings.values()] == [3, 3]


def test_a_wrong_kernel_is_reported_and_not_timed():
    other = sw.compile(replace(SIGNATURE, transposed=True)).artifact
    case, _ = run_job(Job(SIGNATURE, lambda options: other), Settings())
    assert (case.status, case.median_us) == ("wrong", None)


def test_profile_prints_and_saves(tmp_path):
    profile = sw.profile(sw.compile(SIGNATURE), SIGNATURE.sample_args())
    profile.save(tmp_path / "conv.swp")
    (case,) = sw.Profile.load(tmp_path / "conv.swp").cases
    assert case.error < 2e-5
    assert all(kernel.timing.samples for kernel in case.kernels)
    assert SIGNATURE.name in str(profile)
