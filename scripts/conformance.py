"""Holds every op and module of torch's own test databases against eager.

python scripts/conformance.py --output outcomes.jsonl
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import conformance

from stridewise.workers import Pool, WorkerLostError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="a regex for the names to take")
    parser.add_argument("--kinds", nargs="+", default=conformance.KINDS)
    parser.add_argument("--samples", type=int, default=2, help="of each kind; twice as many in f32")
    parser.add_argument("--slice", type=int, help="take only this many names, at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        help="a line of JSON for each name; a name that is there already is not run again",
    )
    given = parser.parse_args()
    names = [name for name in conformance.subjects() if re.search(given.filter, name)]
    if not names:
        parser.error(f"no name matches {given.filter!r}: OpInfo spells them as `special.i0e`")
    names = random.Random(given.seed).sample(names, given.slice) if given.slice else names
    lines = given.output.read_text().splitlines() if given.output.exists() else []
    rows = {row["name"]: row for row in map(json.loads, lines)}
    names = [name for name in names if name not in rows]
    check = partial(
        conformance.check,
        seed=given.seed,
        count=given.samples,
        kinds=given.kinds,
        target=given.target,
        device=given.device,
    )
    with Pool(given.jobs, 600) as pool, given.output.open("a") as file:
        for name, outcome in zip(names, pool.map(check, names)):
            if isinstance(outcome, WorkerLostError):
                outcome = conformance.Outcome(faults=[str(outcome)])
            rows[name] = {"name": name, **vars(outcome)}
            print(json.dumps(rows[name], default=sorted), file=file, flush=True)
    sys.exit(bool(report(list(rows.values()))))


def report(rows: list[dict[str, Any]]) -> int:
    """Returns the number of names with a fault."""
    tried, compiled = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for row in rows:
        for kind, whole in row["compiled"].items():
            key = "modules" if row["name"].startswith("module") else "ops", kind
            tried[key], compiled[key] = tried[key] + 1, compiled[key] + whole
        for fault in row["faults"][:3]:
            print(f"{row['name']}: {fault}")
    for key in sorted(tried):
        print(f"{' '.join(key)}: {compiled[key]} of {tried[key]} compile whole")
    left = {re.split("[.:]", op.removeprefix("aten."))[0] for r in rows for op in r["in_torch"]}
    faulty = sum(bool(row["faults"]) for row in rows)
    print(f"In torch for some sample: {' '.join(sorted(left))}")
    print(f"{len(rows)} checked in {sum(row['runs'] for row in rows):,} calls, {faulty} faulty")
    return faulty


if __name__ == "__main__":
    main()
