"""Sets the CPU's probed ceilings beside what torch reaches, and what the system reports."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from stridewise.passes.compiler.standalone import compile_probes
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.measure.probes import measure_ceilings
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def best_rate(call: Call, amount: int) -> float:
    timing = time_in_rounds({"": call}, Effort(seconds=1), pause=False)[""]
    return amount / min(timing.samples) / 1e3


def main() -> None:
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["STRIDEWISE_CACHE_DIR"] = cold_cache
        started = time.perf_counter()
        ours = measure_ceilings(compile_probes(find_target("cpu")), "cpu")
        print(f"Compiled and ran the probes in {time.perf_counter() - started:.1f} s")
    data = torch.ones(2**27)
    source, target = data.chunk(2)
    summing = best_rate(data.sum, data.nbytes)
    copying = best_rate(partial(target.copy_, source), data.nbytes)
    print(f"Main memory: {ours.dram_gbps:.1f} GB/s; torch sums {summing:.1f}, copies {copying:.1f}")
    squares = [torch.ones(side, side) for side in (512, 1024, 2048)]
    sgemm = max(best_rate(partial(torch.mm, m, m), 2 * len(m) ** 3) for m in squares)
    print(f"Peak: {ours.peak_gflops:.0f} GFLOP/s; torch's best sgemm reaches {sgemm:.0f}")
    reported = [(CACHES / f"index{n}/size").read_text().strip() for n in (0, 2, 3)]
    print(f"Caches: {[f'{size >> 10}K' for size in ours.cache_bytes]}; the system says {reported}")
    line = (CACHES / "index0/coherency_line_size").read_text().strip()
    print(f"Line: {ours.cache_line_bytes} bytes; the system says {line}")


if __name__ == "__main__":
    main()
