"""Runs ONNX's own node tests: each is compiled on zeros, and then called on the test's data.

python scripts/onnx_backend.py [--filter REGEX] [--eager]
"""

import argparse
import os
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.onnx_nodes import cases, outcome

from stridewise.machine import usable_workers
from stridewise.workers import Pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--filter", default="", help="a regular expression for test names")
    parser.add_argument("--eager", action="store_true", help="run the torch module, uncompiled")
    arguments, counts = parser.parse_args(), Counter[str]()
    chosen = {name: test for name, test in cases().items() if re.search(arguments.filter, name)}
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    with Pool(usable_workers(len(chosen)), 300) as pool:
        outcomes = pool.map(partial(outcome, arguments.eager), chosen.values())
        for name, found in zip(chosen, outcomes):
            counts[str(found).partition(":")[0]] += 1
            if found != "passed":
                print(f"{name}: {found}", flush=True)
    print(f"{len(chosen)} tests: {dict(counts)}")
    sys.exit(not chosen or bool(counts.keys() - {"passed", "refused", "void"}))


if __name__ == "__main__":
    main()
