"""A ResNet-18 training step (forward, backward, SGD) through torch.compile, beside eager."""

import argparse
import copy
import runpy
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from stridewise.dynamo.recording import KernelCall, recorded_calls
from stridewise.machine import keep_freed_memory
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE

SAMPLE = Path(__file__).parents[1] / "samples" / "resnet18.py"
LAYOUTS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
# Rounding flips a few ReLUs, each of which moves the gradients by far more than rounding does.
# So eager in float32 misses the tolerance too, and we are also allowed a multiple of its error.
EAGER_ERRORS_ALLOWED = 5

State = Mapping[str, Mapping[str, torch.Tensor]]


class Trainer:
    def __init__(self, model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.model, self.images, self.labels = model, images, labels
        self.forward = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(self) -> None:
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.forward(self.images), self.labels).backward()
        self.optimizer.step()

    def state(self) -> State:
        return {
            "gradients": {name: weight.grad for name, weight in self.model.named_parameters()},
            "statistics": dict(self.model.named_buffers()),
        }


def worst_errors(state: State, exact: State) -> dict[str, float]:
    """For each group of tensors, the largest relative L2 error of any one; NaN if any is."""
    worst = {}
    for group, references in exact.items():
        errors = [
            (state[group][name] - reference).double().norm() / reference.double().norm()
            for name, reference in references.items()
        ]
        worst[group] = torch.stack(errors).max().item()
    return worst


def check(trainers: Mapping[str, Trainer], exact: Trainer) -> bool:
    """Compare each trainer's first step with the one in float64."""
    errors = {way: worst_errors(t.state(), exact.state()) for way, t in trainers.items()}
    allowed = {
        group: max(
            MODEL_TOLERANCE,
            *(EAGER_ERRORS_ALLOWED * errors[f"eager {layout}"][group] for layout in LAYOUTS),
        )
        for group in exact.state()
    }
    print(f"{'error against float64':26}{'gradients':>12}{'statistics':>12}")
    for way, row in (*errors.items(), ("allowed", allowed)):
        print(f"{way:26}{row['gradients']:12.1e}{row['statistics']:12.1e}")
    return all(row[group] <= allowed[group] for row in errors.values() for group in allowed)


def print_times(trainers: Mapping[str, Trainer], effort: Effort) -> None:
    timings = time_in_rounds({way: t.step for way, t in trainers.items()}, effort, pause=False)
    medians = {way: timing.median_us for way, timing in timings.items()}
    best_eager = min(medians[f"eager {layout}"] for layout in LAYOUTS)
    print(f"\n{'one step':26}{'ms':>12}{'vs best eager':>16}")
    for way, median in medians.items():
        print(f"{way:26}{median / 1e3:12.1f}{best_eager / median:15.2f}x")


def print_kernels(way: str, calls: Sequence[KernelCall], count: int) -> None:
    rows = []
    for call in calls:
        kernel = call.kernel
        times = kernel.clock.time_kernels(kernel.placed(call.args), 3)
        for dispatch, samples in zip(kernel.dispatches, times):
            if samples:
                rows.append((statistics.median(samples) / 1e3, kernel.name, dispatch))
    rows.sort(key=lambda row: -row[0])
    total = sum(row[0] for row in rows)
    copying = sum(ms for ms, _, dispatch in rows if dispatch.kind == "copy")
    print(f"\n{way}: {len(rows)} dispatches take {total:.1f} ms, {copying:.1f} ms of it in copies")
    for ms, graph, dispatch in rows[:count]:
        print(f"{ms:9.2f} ms  {graph:9}{dispatch.module or '':24} {dispatch.name}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="the side of an image")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layout", choices=LAYOUTS, help="compile only this one")
    parser.add_argument(
        "--kernels", type=int, nargs="?", const=30, metavar="N", help="list N costliest dispatches"
    )
    settings = parser.parse_args()
    keep_freed_memory()

    model = runpy.run_path(str(SAMPLE))["build"]()[0].train()
    images = torch.randn(settings.batch, 3, settings.size, settings.size)
    labels = torch.randint(1000, (settings.batch,))

    def trainer(layout: str, dtype: torch.dtype = torch.float32) -> Trainer:
        form = {"dtype": dtype, "memory_format": LAYOUTS[layout]}
        return Trainer(copy.deepcopy(model).to(**form), images.to(**form), labels)

    exact = trainer("nchw", torch.float64)
    trainers = {f"eager {layout}": trainer(layout) for layout in LAYOUTS}
    for eager in (exact, *trainers.values()):
        eager.step()
    for layout in [settings.layout] if settings.layout else LAYOUTS:
        ours = trainers[f"stridewise {layout}"] = trainer(layout)
        ours.forward = torch.compile(
            ours.model, backend="stridewise", dynamic=False, options={"strict": True}
        )
        ours.step()
    if not check(trainers, exact):
        print("the results are wrong, so nothing is timed", file=sys.stderr)
        return 1

    print_times(trainers, Effort(seconds=3.0 * settings.rounds, rounds=settings.rounds))
    for way, each in trainers.items():
        if settings.kernels and each.forward is not each.model:
            with recorded_calls() as calls:
                each.step()
            print_kernels(way, calls, settings.kernels)
    return 0


if __name__ == "__main__":
    sys.exit(main())
