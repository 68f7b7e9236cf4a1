import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from support.faults import crash

import stridewise as sw
from stridewise.files import check_writable
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.measure.cluster import run_on_cluster
from stridewise.runtime_bench.measure.jobs import Batch, Job, Settings
from stridewise.runtime_bench.measure.local import run_locally
from stridewise.runtime_bench.measure.sweep import Sweep
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.runtime_bench.profiles.results import DIRECT, Timing
from stridewise.runtime_bench.profiles.totals import Totals
from stridewise.workers import Worker, WorkerLostError

QUICK = Settings(effort=Effort(seconds=0, rounds=1), complain=print)


def jobs(count):
    signatures = [sw.ConvSignature((1, 2, 4, 4 + n), (2, 2, 1, 1)) for n in range(count)]
    return [Job(s, partial(compile_source, s, resolve_target("cpu"))) for s in signatures]


def sweep(some, path, runner, device="a processor", settings=QUICK, flags=(), **options):
    run = Sweep(Batch(some, resolve_target("cpu"), flags), settings, device).run
    return run(runner, lambda total: nullcontext(print), path, **options)[0]


def pretending(ran, stop_after=None):
    def runner(some, settings, announce):
        for job in some[:stop_after]:
            ran.append(job.name)
            yield job.case, None
        if stop_after:
            raise KeyboardInterrupt

    return runner


def test_an_interrupted_sweep_resumes_and_a_finished_one_runs_again(tmp_path):
    path, some, ran = tmp_path / "run.swp", jobs(5), []
    with pytest.raises(KeyboardInterrupt):
        sweep(some, path, pretending(ran, stop_after=2))
    with pytest.raises(sw.InvalidValueError, match="device differs: a processor before, another"):
        sweep(some, path, pretending(ran), device="another")
    profile = sweep(some, path, pretending(ran))
    assert ran == [job.name for job in some] == [case.name for case in profile.cases]
    sweep(some, path, pretending(ran))
    assert (len(ran), len(sw.Profile.load(path).cases)) == (10, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"settings": replace(QUICK, effort=Effort(seconds=2, rounds=1))},
            r"\(the timing method differs: about 0 s for each way before, about 2 s [a-z ]+\)",
        ),
        ({"flags": ["--fast"]}, "compiler flags differs: none before, --fast after"),
        (
            {"settings": replace(QUICK, options=replace(QUICK.options, winograd=False))},
            "options differs: --target cpu before, --target cpu --no-winograd after",
        ),
        ({}, r"\(the number of threads differs: \d+ before, 999 after\)"),
    ],
)
def test_a_refusal_to_resume_says_what_differs(tmp_path, monkeypatch, change, message):
    with pytest.raises(KeyboardInterrupt):
        sweep(jobs(2), tmp_path / "run.swp", pretending([], stop_after=1))
    if not change:
        monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
    with pytest.raises(sw.InvalidValueError, match=message):
        sweep(jobs(2), tmp_path / "run.swp", pretending([]), **change)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_run_on_one_output_is_refused_and_costs_the_first_nothing(tmp_path, overwrite):
    path, link, some = tmp_path / "run.swp", tmp_path / "link.swp", jobs(3)
    link.symlink_to(path)

    def runner(some, settings, announce):
        for done, job in enumerate(some):
            for name in path, link:
                with pytest.raises(sw.InvalidValueError, match="another run is writing"):
                    sweep(some, name, pretending([]), overwrite=overwrite)
            so_far = sw.Profile.load(path)
            assert len(so_far.cases) == done
            # The command line checks before it loads or probes anything.
            for write in check_writable, so_far.save:
                with pytest.raises(sw.InvalidValueError, match="another run is writing"):
                    write(path)
            yield job.case, None

    sweep(some, path, runner)
    assert len(sw.Profile.load(path).cases) == 3
    assert set(tmp_path.iterdir()) == {path, link}


def test_a_killed_run_does_not_block_the_next(tmp_path):
    path = tmp_path / "run.swp"
    script = (
        "import pathlib, signal, sys; from stridewise.files import sole_writer\n"
        "with sole_writer(pathlib.Path(sys.argv[1])): signal.raise_signal(signal.SIGKILL)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    check_writable(path)
    assert len(sweep(jobs(2), path, pretending([])).cases) == 2
    assert list(tmp_path.iterdir()) == [path]


def test_other_files_are_replaced_only_on_request(tmp_path):
    profile, notes = tmp_path / "run.swp", tmp_path / "notes.txt"
    sweep(jobs(2), profile, pretending([]))
    notes.write_text("not a profile")
    for path in profile, notes:
        before = path.read_bytes()
        with pytest.raises(sw.InvalidValueError, match="--overwrite"):
            sweep(jobs(3), path, pretending([]))
        assert path.read_bytes() == before
        assert len(sweep(jobs(3), path, pretending([]), overwrite=True).cases) == 3


def test_a_crash_costs_one_case_and_leaves_a_command():
    first, second = jobs(2)
    outcomes = run_locally([replace(first, build=crash), second], replace(QUICK, splat=1), print)
    (crashed, _), (fine, _) = outcomes
    assert (crashed.status, fine.status) == ("failed", "ok")
    assert "crashed" in crashed.reason
    assert "stridewise run conv -n 1 -c 2" in crashed.reason
    assert fine.error > 0


def test_a_crash_among_reorders_costs_only_its_own_case():
    signatures = [ReorderSignature(2, 3, 4, length) for length in (1, 2, None)]
    some = [Job(s, partial(compile_source, s, resolve_target("cpu"))) for s in signatures]
    some[1] = replace(some[1], build=crash)
    cases = [case for case, _ in run_locally(some, QUICK, print)]
    assert [case.status for case in cases] == ["ok", "failed", "ok"]
    assert cases[0].speed_against("baseline") > 0


def test_a_long_sweep_that_is_saved_lists_only_what_went_wrong(tmp_path):
    def runner(some, settings, announce):
        yield from ((job.case, None) for job in some[1:])
        yield replace(some[0].case, status="failed"), None

    some = [Job(ReorderSignature(1, 1, 1, length), print) for length in range(1, 1003)]
    assert [case.status for case in sweep(some, tmp_path / "run.swp", runner).cases] == ["failed"]
    assert len(sw.Profile.load(tmp_path / "run.swp").cases) == 1002


def test_a_hung_worker_is_ended():
    worker = Worker(seconds=2)
    process = worker.call(os.getpid)
    with pytest.raises(WorkerLostError, match="did not finish"):
        worker.call(time.sleep, 600)
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def test_layouts_are_costed_against_the_best_for_each_problem():
    def timed(width, layout, microseconds):
        job = Job(sw.ConvSignature((1, 2, 4, width), (2, 2, 1, 1), layout=layout), print)
        return replace(job.case, timings={DIRECT: Timing(((microseconds,),))})

    cases = [timed(4, "NCHW", 40), timed(4, "NHWC", 10), timed(5, "NCHW", 7), timed(5, "NHWC", 7)]
    costs = Totals([*cases, timed(6, "NCHW", 999)]).layout_costs()
    assert costs == {"NCHW": (pytest.approx(2), 2), "NHWC": (pytest.approx(1), 2)}


def test_a_cluster_loses_and_doubles_no_case_when_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with distributed.LocalCluster(n_workers=0, **local) as cluster:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny"]
        command += ["--nthreads=1", "--host=127.0.0.1", "--no-dashboard"]
        workers = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
        try:
            cluster.wait_for_workers(2, timeout=120)
            some, cases = jobs(5), []
            for case, _ in run_on_cluster(address, None, {}, some, QUICK, print):
                cases.append(case)
                workers[0].send_signal(signal.SIGKILL)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert sorted(case.key for case in cases) == sorted(job.case.key for job in some)
    assert all(case.status == "ok" and " on " in case.device for case in cases)
