"""Compiles random convolutions or graphs, and compares each with float64.

python scripts/stress.py [--count 5000] [--target cpu] [--seed 0] [--graphs] [--changing]
python scripts/stress.py --uneven | --integers
python scripts/stress.py --target vulkan --cooperative
python scripts/stress.py --target cuda:sm_90 --device cuda-sim [--tensor-cores | --attention]
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.attentions import attention_faults_by_seed
from support.cooperative import cooperative_faults_by_seed
from support.dynamic_convolutions import changing_convolution_faults_by_seed
from support.dynamic_graphs import changing_faults_by_seed
from support.integers import integer_faults_by_seed
from support.random_graphs import graph_faults_by_seed
from support.several import faults_by_seed
from support.tensor_cores import tensor_core_faults_by_seed
from support.uneven import uneven_faults_by_seed

from stridewise.machine import usable_workers
from stridewise.workers import Pool

_TOGETHER, _PRODUCTS_TOGETHER = 20, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the first one")
    parser.add_argument("--graphs", action="store_true", help="of many kinds of op")
    parser.add_argument("--changing", action="store_true", help="call them at other sizes")
    parser.add_argument("--tensor-cores", action="store_true", help="under random schedules")
    parser.add_argument("--attention", action="store_true", help="with masks, in both directions")
    parser.add_argument("--cooperative", action="store_true", help="tiny, on Vulkan's matrix units")
    parser.add_argument("--integers", action="store_true", help="int8, at its extremes too")
    parser.add_argument("--uneven", action="store_true", help="Winograd on inputs of any scale")
    parser.add_argument(
        "--device", help="except for graphs of fixed sizes; by default, the target's"
    )
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    find, together = partial(faults_by_seed, device=arguments.device), _TOGETHER
    if arguments.changing:
        find = changing_faults_by_seed if arguments.graphs else changing_convolution_faults_by_seed
        find, together = partial(find, device=arguments.device), 1
    elif arguments.integers:
        find = partial(integer_faults_by_seed, device=arguments.device)
    elif arguments.attention:
        find = partial(attention_faults_by_seed, device=arguments.device)
        together = _PRODUCTS_TOGETHER
    elif arguments.cooperative:
        find, together = cooperative_faults_by_seed, _PRODUCTS_TOGETHER
    elif arguments.uneven:
        find = uneven_faults_by_seed
    elif arguments.graphs:
        find, together = graph_faults_by_seed, 1
    elif arguments.tensor_cores:
        find = partial(tensor_core_faults_by_seed, device=arguments.device or "cuda-sim")
        together = _PRODUCTS_TOGETHER
    check, faulty = partial(find, arguments.target), 0
    batches = [seeds[first : first + together] for first in range(0, len(seeds), together)]
    with tempfile.TemporaryDirectory() as cache, Pool(usable_workers(len(seeds)), 1800) as pool:
        os.environ |= {"STRIDEWISE_CACHE_DIR": cache, "OMP_WAIT_POLICY": "PASSIVE"}
        for batch, faults in zip(batches, pool.map(check, batches)):
            # A crash or a failed compile counts against all that were in it.
            for seed, fault in (
                faults if isinstance(faults, dict) else dict.fromkeys(batch, faults)
            ).items():
                print(f"seed {seed}: {fault}")
                faulty += 1
            print(f"{batch.stop - seeds.start:,} checked, {faulty} faulty", flush=True)
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
