"""Times the suite on the CPU beside torch, and with --stock beside IREE's own convolutions."""

import argparse
import os
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from cases import SUITE, print_means, suite

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.compiler.standalone import compile_probes
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.measure.jobs import Job, Settings
from stridewise.runtime_bench.measure.peers import STOCK
from stridewise.runtime_bench.measure.probes import measure_ceilings
from stridewise.runtime_bench.measure.running import run_job
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.runtime_bench.profiles.results import EAGER, CaseResult


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", type=Path, default=SUITE)
    parser.add_argument("--filter", default="", help="a regular expression for case names")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--schedules", action="store_true", help="show each kernel's schedule")
    parser.add_argument("--seconds", type=float, default=0.3)
    arguments = parser.parse_args()

    keep_freed_memory()
    target = resolve_target("cpu")
    peers = (EAGER, STOCK) if arguments.stock else (EAGER,)
    ceilings = measure_ceilings(compile_probes(target), "cpu")
    settings = Settings(effort=Effort(arguments.seconds), peers=peers, ceilings=ceilings)
    print(f"{cpu_name()} ({target.name}), {target.cores} threads\n")
    print("| Case | us | GFLOP/s | " + " | ".join(f"x {way}" for way in peers) + " |")
    print("| --- " * (3 + len(peers)) + "|")
    results: dict[sw.ConvSignature, CaseResult] = {}
    scratch = []
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["STRIDEWISE_CACHE_DIR"] = cold_cache
        for given in suite(arguments.workload, arguments.filter):
            signature = replace(given, dtype=arguments.dtype)
            job = Job(signature, partial(compile_source, signature, target))
            case, _ = run_job(job, settings)
            if case.status != "ok":
                raise SystemExit(f"{case.name} is {case.status}: {case.reason}")
            results[signature] = case
            manifest = job.build(settings.options).manifest
            memory = manifest.arena_bytes + manifest.scratch_bytes * target.cores
            scratch.append(memory / case.bytes)
            print_row(case, peers, arguments.schedules)
    for way in peers:
        ratios = {signature: case.speed_against(way) for signature, case in results.items()}
        print_means({signature: ratio for signature, ratio in ratios.items() if ratio}, way)
    kernels = [kernel for case in results.values() for kernel in case.kernels]
    for algorithm in "direct", "winograd":
        if shares := [
            k.roofline for k in kernels if (k.dispatch.schedule or "").startswith(algorithm)
        ]:
            typical = statistics.median(shares)
            print(f"Roofline, {algorithm}: median {typical:.0%}, most {max(shares):.0%}")
    seconds = [case.compile_seconds for case in results.values()]
    print(f"\nCold compile: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s")
    print(f"Scratch memory: at most {max(scratch):.1f}x the operands")


def print_row(case: CaseResult, peers: tuple[str, ...], schedules: bool) -> None:
    ratios = [f"{ratio:.2f}" if (ratio := case.speed_against(way)) else "-" for way in peers]
    cells = [case.name, f"{case.median_us:.0f}", f"{case.gflops:.0f}", *ratios]
    print("| " + " | ".join(cells) + " |", flush=True)
    for kernel in case.kernels if schedules else ():
        dispatch = kernel.dispatch
        print(f"    {kernel.timing.median_us:6.0f} {dispatch.schedule or dispatch.name}")


if __name__ == "__main__":
    main()
