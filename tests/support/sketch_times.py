"""Schedules that the sketch timed on an H200, in our terms."""

import csv
import itertools
from pathlib import Path

from stridewise.passes.compiler.targets import resolve_target
from stridewise.passes.kernels.cuda.costs import work_of
from stridewise.passes.kernels.cuda.schedule import TensorCoreSchedule
from stridewise.passes.kernels.cuda.tiling import tiling_of
from stridewise.passes.kernels.problem import ConvProblem, Window
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.signatures.spec import TensorSpec

TIMES = Path(__file__).resolve().parents[3] / "shared" / "hopper" / "h200-schedules.csv"
COMPUTES = {"forward": "features", "input_grad": "image", "weight_grad": "filter"}


def timed_layers():
    """For each layer and direction: its problem, and each schedule's work and microseconds."""
    target = resolve_target("cuda:sm_90")
    for problem, rows in itertools.groupby(
        csv.DictReader(TIMES.read_text().splitlines()), _problem
    ):
        yield (
            problem,
            [
                (work_of(tiling_of(problem, _schedule(row)), target), float(row["us"]))
                for row in rows
            ],
        )


def _problem(row):
    n, c, k = (int(row[name]) for name in "nck")
    names = "image", "window", "stride", "dilation", "padding"
    windows = tuple(
        Window(
            size, taps, (size + 2 * pad - spacing * (taps - 1) - 1) // step + 1, step, spacing, pad
        )
        for size, taps, step, spacing, pad in zip(*(map(int, row[n].split("x")) for n in names))
    )
    dtype = "float32" if row["dtype"] == "tf32" else "float16"
    order = Permutation.channels_last(len(windows) + 2).axes
    specs = (
        TensorSpec(name, (*channels, *(getattr(w, size) for w in windows)), dtype, order)
        for name, channels, size in (
            ("image", (n, c), "image"),
            ("filter", (k, c), "taps"),
            ("features", (n, k), "features"),
        )
    )
    return ConvProblem(COMPUTES[row["direction"]], *specs, windows, 1)


def _schedule(row):
    warps, wgmma = int(row["warps"]), row["unit"] == "wgmma"
    return TensorCoreSchedule(
        "wgmma" if wgmma else "mma.sync",
        (int(row["rows"]), int(row["columns"])),
        (warps, 1) if wgmma else (warps // 2, 2),
        int(row["stages"]),
        overlap=wgmma and row["overlap"] == "1",
        # Its weight gradients have k along the rows unless they are swapped.
        swap=(row["swap"] == "1") != (row["direction"] == "weight_grad"),
        halo=int(row["halo"]) * len(row["window"].split("x")),
        splits=int(row["splits"]),
    )
