"""Feeds our readers damaged workloads, profiles, bundles and tuning files.

python scripts/fuzz.py [--count 5000] [--seed 0]
"""

import argparse
import random
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.damage import KINDS, read_damaged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=5000, help="files of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    faults: set[tuple[str, int | None]] = set()
    for kind in KINDS:
        refused = 0
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(arguments.seed, arguments.seed + arguments.count):
                try:
                    refused += read_damaged(kind, random.Random(seed), Path(folder, "damaged"))
                except Exception as error:  # Any other than our own is a fault.
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    if (frame.filename, frame.lineno) not in faults:
                        faults.add((frame.filename, frame.lineno))
                        print(f"{kind}, seed {seed}: {traceback.format_exc(limit=-4)}")
        print(f"{kind}: {refused:,} of {arguments.count:,} refused", flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
