"""Sweeps synthetic ragged shapes through `stridewise run`, and watches its memory."""

import argparse
import csv
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

DTYPE_BYTES = {"int32": 4, "int64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
MOST_BYTES = 10**6
HEADER = ("batch", "tables", "ads", "length", "broadcast", "dtype")


def write_shapes(path: Path, count: int) -> None:
    """Sizes are log-uniform, and a shape whose result passes 1 MB is drawn again."""
    draw, rows = random.Random(0), {}
    while len(rows) < count:
        sizes = [round(most ** draw.random()) for most in (2048, 100, 500, 500)]
        dtype = draw.choice(list(DTYPE_BYTES))
        if math.prod(sizes) * DTYPE_BYTES[dtype] <= MOST_BYTES:
            rows[*sizes, draw.randrange(2), dtype] = None
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([HEADER, *rows])


def resident_megabytes(process: psutil.Process) -> float:
    try:
        family = [process, *process.children(recursive=True)]
        return sum(each.memory_info().rss for each in family) / 1e6
    except psutil.NoSuchProcess:
        return math.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=62_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        table, profile = Path(folder, "shapes.csv"), Path(folder, "shapes.swp")
        write_shapes(table, arguments.shapes)
        started, sizes = time.perf_counter(), []
        command = [sys.executable, "-m", "stridewise", "run", table, "--output", profile]
        sweep = psutil.Popen(command, stderr=subprocess.DEVNULL)
        while sweep.poll() is None:
            sizes.append(resident_megabytes(sweep))
            time.sleep(1)
        print(
            f"\n{time.perf_counter() - started:.0f} s, {profile.stat().st_size / 1e6:.0f} MB file"
        )
    tenths = ", ".join(f"{sizes[len(sizes) * tenth // 10]:.0f}" for tenth in range(1, 10))
    print(f"Resident MB of all its processes, at each tenth of the run: {tenths}")
    sys.exit(sweep.returncode)


if __name__ == "__main__":
    main()
