"""How close direct kernels come to the FMA peak, and how their time grows with the batch."""

import argparse
import statistics
from dataclasses import replace
from functools import partial

from cases import suite

import stridewise as sw
from stridewise.machine import keep_freed_memory
from stridewise.passes.compiler.standalone import compile_probes
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.measure.probes import measure_ceilings
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

# Operations for each byte of the tensors, above which a case counts as bound by compute.
COMPUTE_BOUND = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for case names")
    arguments = parser.parse_args()

    keep_freed_memory()
    ceilings = measure_ceilings(compile_probes(find_target("cpu")), "cpu")
    print("| Case | Direct GFLOP/s | Time per image at 10x |\n" + "| --- " * 3 + "|")
    rates, growths = [], []
    for signature in filter(is_compute_bound, suite(pattern=arguments.filter)):
        batch, *image = signature.input_shape
        calls = {
            "direct": bound(signature, winograd=False),
            "default": bound(signature),
            "larger": bound(replace(signature, input_shape=(10 * batch, *image))),
        }
        timings = time_in_rounds(calls, Effort(seconds=0.2, rounds=6), pause=False)
        us = {way: timing.median_us for way, timing in timings.items()}
        rates.append(signature.flops / us["direct"] / 1e3)
        growths.append(us["larger"] / 10 / us["default"])
        print(f"| {signature.name} | {rates[-1]:.0f} | {growths[-1]:.2f}x |", flush=True)
    print(f"\nFMA peak: {ceilings.peak_gflops:.0f} GFLOP/s")
    best, typical = (pick(rates) / ceilings.peak_gflops for pick in (max, statistics.median))
    print(f"Direct kernels: {best:.0%} of it at best, and {typical:.0%} in the median")
    typical = statistics.median(growths)
    print(f"Time per image at 10x the batch: median {typical:.2f}x, most {max(growths):.2f}x")


def is_compute_bound(signature: sw.ConvSignature) -> bool:
    moved = sum(spec.nbytes for spec in (*signature.arguments, *signature.results))
    return signature.flops > COMPUTE_BOUND * moved


def bound(signature: sw.ConvSignature, winograd: bool = True) -> Call:
    return partial(sw.compile(signature, winograd=winograd), *signature.sample_args())


if __name__ == "__main__":
    main()
