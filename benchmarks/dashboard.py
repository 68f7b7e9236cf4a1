"""Times the dashboard as a user sees it: from the process's start, or a key, to the terminal.

python benchmarks/dashboard.py [--cases 62000] [--repeats 5]
"""

import argparse
import fcntl
import os
import pty
import random
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from stridewise.core.artifact import Dispatch
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import CaseResult, KernelResult, Timing
from stridewise.runtime_bench.profiles.store import write_profile
from stridewise.tui.open_profile import SAMPLE

ESCAPES = re.compile(rb"\x1b\[[0-9;?<>=$ ]*[A-Za-z]")
PATIENCE_SECONDS = 30
# What is timed, the keys, and the text that shows that they took effect.
STEPS = [
    ("sort by name", "S", "case↑"),
    ("sort by share", "s", "share of time↓"),
    ("sort by median", "s", "median↓"),
    (None, "/", "Filter: words"),
    ("filter, keeping every case", "x", "/x: "),
    ("filter, keeping some", "7", "/x7: "),
]


class Terminal:
    """The dashboard on a pseudo-terminal of 140x40."""

    def __init__(self, profile: Path) -> None:
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 140, 0, 0))
        self._process = subprocess.Popen(
            [sys.executable, "-m", "stridewise", "tui", profile],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm-256color", "COLUMNS": "140", "LINES": "40"},
        )
        os.close(theirs)

    def wait_for(self, text: str) -> None:
        seen, deadline = b"", time.monotonic() + PATIENCE_SECONDS
        while text.encode() not in ESCAPES.sub(b"", seen):
            if not select.select([self._ours], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise TimeoutError(f"the dashboard never showed {text!r}")
            seen += os.read(self._ours, 1 << 16)

    def time_keys(self, keys: str, effect: str) -> float:
        while select.select([self._ours], [], [], 0.3)[0]:
            os.read(self._ours, 1 << 16)
        start = time.perf_counter()
        os.write(self._ours, keys.encode())
        self.wait_for(effect)
        return time.perf_counter() - start

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._ours)


def synthetic_cases(number: int) -> Iterator[CaseResult]:
    chance = random.Random(0)
    for index in range(number):
        shape = [chance.randint(1, most) for most in (64, 512, 224, 224)]
        median = chance.lognormvariate(6, 1.5)
        ours, torch = (Timing(((t, t * 1.1),)) for t in (median, median * chance.uniform(0.5, 3)))
        yield CaseResult(
            key=f"{index:016x}",
            name=f"conv {'x'.join(map(str, shape))} k64 3x3 p1 f32 NHWC fwd",
            op="conv",
            status="ok",
            count=chance.randint(1, 50),
            signature={"input_shape": shape, "input_layout": "NHWC"},
            flops=chance.randint(10**6, 10**9),
            bytes=chance.randint(10**4, 10**7),
            timings={"direct": ours, "eager": torch},
            kernels=(KernelResult(Dispatch("conv", "compute"), ours),),
        )


def time_session(profile: Path, steps: bool) -> Iterator[tuple[str, float]]:
    start = time.perf_counter()
    with closing(Terminal(profile)) as terminal:
        # The last part to fill in: both tables are on the screen by then.
        terminal.wait_for("Kernels of ")
        yield "first paint", time.perf_counter() - start
        for name, keys, effect in STEPS if steps else ():
            seconds = terminal.time_keys(keys, effect)
            if name:
                yield name, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=62_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    times, limits = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as folder:
        large, environment = Path(folder, "large.swp"), ProfileReader(SAMPLE).environment
        write_profile(large, environment, "", synthetic_cases(arguments.cases), {}, {})
        for title, profile, paint_limit in (
            ("sample", SAMPLE, 1),
            (f"{arguments.cases:,} cases", large, 2),
        ):
            for _ in range(arguments.repeats):
                for name, seconds in time_session(profile, steps=profile == large):
                    times[title, name].append(seconds)
                    limits[title, name] = paint_limit if name == "first paint" else 0.3
    print("| Profile | Step | Median | Worst | Limit |\n| --- | --- | --- | --- | --- |")
    for row, seconds in times.items():
        figures = (statistics.median(seconds), max(seconds), limits[row])
        print("|", " | ".join([*row, *(f"{figure:.2f} s" for figure in figures)]), "|")
    sys.exit(any(statistics.median(times[row]) > limit for row, limit in limits.items()))


if __name__ == "__main__":
    main()
