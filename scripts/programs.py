"""Compiles random Python programs on degenerate examples, and compares each with eager on others.

python scripts/programs.py [--count 5000] [--device cpu] [--seed 0]
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.program_faults import outcomes_by_seed

from stridewise.machine import usable_workers
from stridewise.workers import Pool

_TOGETHER = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the first one")
    given = parser.parse_args()
    seeds = range(given.seed, given.seed + given.count)
    batches = [seeds[first : first + _TOGETHER] for first in range(0, len(seeds), _TOGETHER)]
    faulty, totals = 0, Counter()
    with tempfile.TemporaryDirectory() as cache, Pool(usable_workers(len(seeds)), 1800) as pool:
        os.environ |= {"STRIDEWISE_CACHE_DIR": cache, "OMP_WAIT_POLICY": "PASSIVE"}
        for batch, found in zip(
            batches, pool.map(partial(outcomes_by_seed, given.device), batches)
        ):
            # A crash counts against all that were in it.
            faults, counts = (
                found if isinstance(found, tuple) else (dict.fromkeys(batch, found), {})
            )
            for seed, fault in faults.items():
                print(f"seed {seed}: {fault}")
            faulty += len(faults)
            totals.update(counts)
            print(f"{batch.stop - seeds.start:,} checked, {faulty} faulty", flush=True)
    for (way, outcome), count in sorted(totals.items()):
        print(f"{way}: {count:,} {outcome} ({count / len(seeds):.1%})")
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
