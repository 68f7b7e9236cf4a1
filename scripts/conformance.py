"""Holds every op and module of torch's own test databases against eager.

python scripts/conformance.py --output outcomes.jsonl
"""

import argparse
import json
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import conformance

from stridewise.workers import Pool, WorkerLostError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regex for the names to take")
    parser.add_argument("--kinds", nargs="+", default=conformance.KINDS)
    parser.add_argument("--samples", type=int, default=2, help="of each kind; twice as many in f32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--output", type=Path, help="add a line of JSON for each name")
    given = parser.parse_args()
    names = [name for name in conformance.subjects() if re.search(given.filter, name)]
    check = partial(
        conformance.check,
        seed=given.seed,
        count=given.samples,
        kinds=given.kinds,
        target=given.target,
        device=given.device,
    )
    tried, compiled, faulty = Counter[tuple[str, str]](), Counter[tuple[str, str]](), 0
    with Pool(given.jobs, 600) as pool:
        for name, outcome in zip(names, pool.map(check, names)):
            if isinstance(outcome, WorkerLostError):
                outcome = conformance.Outcome(faults=[str(outcome)])
            for kind, whole in outcome.compiled.items():
                key = "modules" if name.startswith("module") else "ops", kind
                tried[key], compiled[key] = tried[key] + 1, compiled[key] + whole
            faulty += bool(outcome.faults)
            for fault in outcome.faults[:3]:
                print(f"{name}: {fault}", flush=True)
            if given.output:
                with given.output.open("a") as file:
                    print(json.dumps({"name": name, **vars(outcome)}, default=sorted), file=file)
    for key in sorted(tried):
        print(f"{' '.join(key)}: {compiled[key]} of {tried[key]} compile whole")
    print(f"{len(names)} checked, {faulty} faulty")
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
