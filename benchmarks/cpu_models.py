"""Whole models in f32 on the CPU.

`time` sets them beside eager, frozen Inductor, ONNX Runtime and OpenVINO. `kernels` lists the
kernels that lose the most time against their roofs.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import engines
import torch
from cpu_architectures import MODELS, build

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.runtime_bench.measure.known_ceilings import known_ceilings
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE

RIVALS = ("eager", "Inductor", "ONNX Runtime")
SHOWN = (*RIVALS, "OpenVINO")


@torch.no_grad()
def compare(name: str, folder: Path, ways: list[str]) -> float:
    """Our speed against the best rival. Eager gets the better of the two layouts."""
    model, args = build(name)
    last_model, last_args = engines.channels_last(model, args)
    if not (path := folder / f"{name}.onnx").exists():
        engines.export_onnx(model, args, path)
    makers = {
        "eager": lambda: partial(model, *args),
        "Inductor": lambda: engines.inductor(last_model, last_args),
        "ONNX Runtime": lambda: engines.onnx_runtime(path, args),
        "OpenVINO": lambda: engines.openvino(path, args),
    }
    calls = {"ours": partial(sw.compile(model, args), *args)} | {w: makers[w]() for w in ways}
    if "eager" in ways and any(weight.dim() == 4 for weight in model.parameters()):
        calls["eager, channels-last"] = partial(last_model, *last_args)
    expected = model(*args)
    for way, call in calls.items():
        error = (torch.as_tensor(call()) - expected).norm() / expected.norm()
        if not error <= MODEL_TOLERANCE:
            raise SystemExit(f"{name}: {way} is off by {error:.1e}")
    timings = time_in_rounds(calls, Effort(seconds=0.8, rounds=6), pause=True)
    ours = timings.pop("ours").median_us
    speeds = {
        way: min(t.median_us for key, t in timings.items() if key.startswith(way)) / ours
        for way in ways
    }
    best = min(speed for way, speed in speeds.items() if way in RIVALS)
    cells = " | ".join(f"{speed:.2f}" for speed in (*speeds.values(), best))
    print(f"| {name} | {ours / 1e3:.1f} | {cells} |", flush=True)
    torch.compiler.reset()
    return best


def list_kernels(name: str, count: int) -> None:
    """Layers that share a kernel count together."""
    model, args = build(name)
    kernel = sw.compile(model, args)
    ceilings = known_ceilings(kernel.artifact.manifest.target, "cpu", print)
    launches = defaultdict(list)
    for dispatch, times in zip(kernel.dispatches, kernel.clock.time_kernels(args, 9)):
        launches[dispatch.name].append((dispatch, statistics.median(times)))
    total, rows = sum(us for each in launches.values() for _, us in each), []
    for each in launches.values():
        dispatch, spent = each[0][0], sum(us for _, us in each)
        least = len(each) * roof.least_us if (roof := ceilings.roof_of(dispatch)) else 0
        rows.append((spent - least, spent, least, len(each), dispatch))
    far = sum(spent > 0.05 * total and least < 0.5 * spent for _, spent, least, *_ in rows)
    print(
        f"\n{name}: {total / 1e3:.1f} ms, {sum(row[2] for row in rows) / total:.0%} of the roofs, "
        f"{len(kernel.dispatches)} launches. Above 5% of the time and under half the roof: {far}"
    )
    for _, spent, least, times, dispatch in sorted(rows, key=lambda row: -row[0])[:count]:
        label = f"{times} x {dispatch.name} {dispatch.schedule or ''}"
        print(f"{spent / total:6.1%} at {least / spent:4.0%}  {label}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("time", "kernels"))
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL")
    parser.add_argument("--against", nargs="+", choices=SHOWN, default=list(SHOWN))
    parser.add_argument("--onnx", type=Path, metavar="FOLDER", help="keeps the exported models")
    parser.add_argument("--count", type=int, default=8, help="of kernels for each model")
    arguments = parser.parse_args()
    keep_freed_memory()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads")
    if arguments.command == "kernels":
        for name in arguments.models:
            list_kernels(name, arguments.count)
        return
    columns = ["Model", "ms", *arguments.against, "The best but for OpenVINO"]
    print(f"\n| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    with tempfile.TemporaryDirectory() as spare:
        folder = arguments.onnx or Path(spare)
        speeds = [compare(name, folder, arguments.against) for name in arguments.models]
    print(f"\nGeometric mean {statistics.geometric_mean(speeds):.2f}x, at worst {min(speeds):.2f}x")


if __name__ == "__main__":
    main()
