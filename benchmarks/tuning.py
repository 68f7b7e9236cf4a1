"""Tunes a sample of the suite, then times it afresh beside the untuned kernels and torch."""

import argparse
import os
import random
import tempfile
from functools import partial

from cases import print_means, suite

import stridewise as sw
from stridewise.machine import keep_freed_memory
from stridewise.runtime_bench.measure.profiling import check
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--filter", default="", help="a regular expression for case names")
    parser.add_argument("--budget", type=float, default=30, help="seconds for each case")
    arguments = parser.parse_args()

    keep_freed_memory()
    cases = suite(pattern=arguments.filter)
    cases = random.Random(arguments.seed).sample(cases, min(arguments.sample, len(cases)))
    against_untuned, against_torch = {}, {}
    print("| Case | us | x untuned | x torch |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["STRIDEWISE_CACHE_DIR"] = cold_cache
        for signature in cases:
            kernels = sw.compile(signature), sw.tune(signature, budget=arguments.budget)
            args = signature.sample_args()
            if fault := check(kernels[1], signature, args).fault:
                raise SystemExit(f"{signature.name} is wrong: {fault}")
            calls = {name: partial(k, *args) for name, k in zip(("untuned", "tuned"), kernels)}
            calls["torch"] = signature.baseline(*args)
            timings = time_in_rounds(calls, Effort(0.5, rounds=20), pause=False)
            untuned, tuned, torch = (timing.median_us for timing in timings.values())
            against_untuned[signature], against_torch[signature] = untuned / tuned, torch / tuned
            print(
                f"| {signature.name} | {tuned:.0f} | {untuned / tuned:.2f} | {torch / tuned:.2f} |"
            )
            for kernel in kernels:
                print("   ", next(d.schedule for d in kernel.dispatches if d.schedule), flush=True)
    print_means(against_untuned, "untuned")
    print_means(against_torch, "torch")


if __name__ == "__main__":
    main()
