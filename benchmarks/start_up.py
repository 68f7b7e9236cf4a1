"""Seconds from a model to its first result, each in a new process, and a large model's memory.

`--against CHECKOUT` times another version of stridewise in turn with this one.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).parents[1] / "samples"))

from resnet18 import ResNet18, conv_norm

# Each is a run of `measure`, and whether it starts with an empty cache.
RUNS = {
    "ResNet-50, cold": ("resnet50", True),
    "ResNet-50, warm": ("resnet50", False),
    "ResNet-50, new weights": ("new weights", False),
    "ResNet-50, one layer changed": ("one layer", False),
    "ResNet-18 training step, cold": ("training", True),
}


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.steps = nn.Sequential(
            conv_norm(inputs, width, 1),
            nn.ReLU(),
            conv_norm(width, width, 3, stride),
            nn.ReLU(),
            conv_norm(width, 4 * width, 1),
        )
        same_shape = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if same_shape else conv_norm(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.steps(x) + self.shortcut(x))


def resnet50() -> nn.Sequential:
    layers, inputs = [conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for number in range(count):
            layers.append(Bottleneck(inputs, width, 1 if number else stride))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def measure(what: str) -> float:
    """Importing torch and stridewise is not timed."""
    import stridewise as sw
    import stridewise.passes.compiler.driver

    compile_model = sw.compile
    torch.manual_seed(what == "new weights")
    if what == "training":
        model, images = ResNet18(), torch.randn(8, 3, 224, 224)
        started = time.perf_counter()
        torch.compile(model, backend="stridewise")(images).sum().backward()
        return time.perf_counter() - started
    model, images = resnet50(), torch.randn(1, 3, 224, 224)
    if what == "one layer":
        model[12].steps[2][0] = nn.Conv2d(256, 256, 5, padding=2, bias=False)
    model.eval()
    started = time.perf_counter()
    found = compile_model(model, (images,))(images)
    seconds = time.perf_counter() - started
    with torch.no_grad():
        assert (found - model(images)).norm() < 1e-4 * found.norm()
    return seconds


def peak_memory() -> None:
    import stridewise as sw

    model = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.GELU()) for _ in range(16)))
    x, weights = torch.randn(8, 4096), sum(p.nbytes for p in model.parameters())
    kernel = sw.compile(model, (x,))
    for stage in "compile", "first call":
        peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF,))
        print(f"Peak after the {stage}: {1024 * sum(peaks) / weights:.2f}x {weights / 1e9:.2f} GB")
        kernel(x)


def timed(what: str, checkout: Path, cache: str) -> float:
    environment = os.environ | {"STRIDEWISE_CACHE_DIR": cache, "PYTHONPATH": str(checkout)}
    command = [sys.executable, __file__, "--measure", what]
    return float(
        subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--filter", default="", help="take the runs whose name has this")
    parser.add_argument("--memory", action="store_true", help="compile a model of 1 GB instead")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure or arguments.memory:
        print(measure(arguments.measure)) if arguments.measure else peak_memory()
        return
    checkouts = [Path(__file__).parents[1], *filter(None, [arguments.against])]
    seconds: dict[str, dict[Path, list[float]]] = {}
    for _ in range(arguments.rounds):
        for checkout in checkouts:
            with tempfile.TemporaryDirectory() as folder:
                for name, (what, cold) in RUNS.items():
                    is_new = what in ("new weights", "one layer") and checkout == arguments.against
                    if arguments.filter in name and not is_new:
                        cache = tempfile.mkdtemp(dir=folder) if cold else cache  # noqa: F821
                        times = seconds.setdefault(name, {}).setdefault(checkout, [])
                        times.append(timed(what, checkout, cache))
    print("| First result | Seconds | Against | Ratio |\n" + "| --- " * 4 + "|")
    for name, times in seconds.items():
        ours, *other = map(statistics.median, times.values())
        beside = f"{other[0]:.1f} | {ours / other[0]:.2f}" if other else " | "
        print(f"| {name} | {ours:.2f} | {beside} |")


if __name__ == "__main__":
    main()
