"""Does `diff --fail-above 15` pass the same code, and fail code that is really twice as slow?

python benchmarks/diff_gate.py [--pairs 10] [--workload FILE] [--seconds 0.3]

Each pair is two fresh runs of the same code. A third run, which does each call's work twice, is
set against the first.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from stridewise.runtime_bench.profiles.comparison import compare
from stridewise.runtime_bench.profiles.profile import Profile

WORKLOAD = Path(__file__).resolve().parents[1] / "samples" / "resnet50_layers.txt"
LIMIT = 15
STRIDEWISE = ["-m", "stridewise"]
# Python runs this at start-up, and so in the worker processes too.
TWICE_AS_SLOW = """
from stridewise.runtime_bench.runtime.kernel import Kernel

once = Kernel.run

def twice(*args, **kwargs):
    once(*args, **kwargs)
    return once(*args, **kwargs)

Kernel.run = twice
"""


def record(start_up: str, words: list[str], path: Path) -> Path:
    path.with_name("sitecustomize.py").write_text(start_up)
    command = [sys.executable, "-B", *STRIDEWISE, "run", *words, "--output", path]
    environment = os.environ | {"PYTHONPATH": str(path.parent)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"a run failed:\n{done.stdout}{done.stderr}")
    return path


def gate(before: Path, after: Path) -> tuple[bool, str]:
    """Whether the command fails, and a line about the cases behind that."""
    command = [sys.executable, *STRIDEWISE, "diff", before, after, "--fail-above", str(LIMIT)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    comparison = compare(*(Profile.load(path, code=False) for path in (before, after)))
    changes = [pair.change.ratio - 1 for pair in comparison.pairs if pair.change]
    cases = f"{len(comparison.failures(LIMIT))} of {len(comparison.pairs)} cases"
    verdict = "fails" if done.returncode else "passes"
    return bool(done.returncode), f"{verdict}: {cases}, {min(changes):+.0%} to {max(changes):+.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--workload", default=str(WORKLOAD))
    parser.add_argument("--seconds", help="passed on to `stridewise run`")
    arguments = parser.parse_args()
    words = [arguments.workload, *(["--seconds", arguments.seconds] if arguments.seconds else [])]
    false_alarms = caught = 0
    print("| Pair | Same code | Twice the work |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for pair in range(1, arguments.pairs + 1):
            first = record("", words, Path(folder, "first.swp"))
            alarm, same = gate(first, record("", words, Path(folder, "second.swp")))
            failed, slow = gate(first, record(TWICE_AS_SLOW, words, Path(folder, "slow.swp")))
            false_alarms += alarm
            caught += failed
            print(f"| {pair} | {same} | {slow} |", flush=True)
    print(f"\nOf {arguments.pairs}: {false_alarms} false alarms, {caught} slowdowns caught.")
    sys.exit(false_alarms > arguments.pairs // 10 or caught < arguments.pairs)


if __name__ == "__main__":
    main()
