"""Norms through torch.compile beside eager, the error of long sums, and the cost of checks."""

import argparse
import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from unittest import mock

import torch
import torch._functorch.config
from torch import nn

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.passes.compiler.driver import build
from stridewise.passes.targets.registry import resolve_target
from stridewise.passes.transforms.add_checks import AddChecks
from stridewise.passes.transforms.base import Compilation
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}


class OverChannels(nn.Sequential):
    """As ConvNeXt applies a norm to an image."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self[0](x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


NORMS: dict[str, tuple[Callable[[int], nn.Module], list[tuple[int, ...]]]] = {
    "layer": (lambda c: OverChannels(nn.LayerNorm(c)), [(8, 96, 56, 56), (16, 768, 14, 14)]),
    "rms": (lambda c: OverChannels(nn.RMSNorm(c)), [(8, 96, 56, 56), (16, 768, 14, 14)]),
    "group": (partial(nn.GroupNorm, 32), [(2, 320, 64, 64), (8, 512, 16, 16)]),
    "instance": (partial(nn.InstanceNorm2d, affine=True), [(4, 64, 128, 128), (8, 256, 32, 32)]),
    "batch": (nn.BatchNorm2d, [(32, 64, 56, 56), (32, 256, 14, 14)]),
}
SUMS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "var": torch.var,
    "cumsum": partial(torch.cumsum, dim=0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("speed", "error", "checks"))
    parser.add_argument("--filter", default="", help="a regular expression for case names")
    parser.add_argument("--elements", type=int, default=10**8, help="in the longest sum")
    arguments = parser.parse_args()
    keep_freed_memory()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads\n")
    if arguments.part == "speed":
        print_speeds(arguments.filter)
    elif arguments.part == "error":
        print_errors(arguments.elements)
    else:
        print_costs()


def ratio(
    first: Callable[[], object], second: Callable[[], object], seconds: float = 0.4
) -> tuple[float, float]:
    """The second's time over the first's, round by round, and the first's microseconds."""
    a, b = time_in_rounds({"a": first, "b": second}, Effort(seconds, 20), pause=False).values()
    pairs = zip(a.rounds, b.rounds)
    return statistics.median(
        statistics.median(y) / statistics.median(x) for x, y in pairs
    ), a.median_us


def directions(module: nn.Module, x: torch.Tensor) -> Iterator[Callable[[], object]]:
    yield partial(module, x)
    y = module(x)
    yield partial(
        torch.autograd.grad, y, [x, *module.parameters()], torch.randn_like(y), retain_graph=True
    )


def print_speeds(pattern: str) -> None:
    torch._functorch.config.donated_buffer = False
    print("| Case | us | x eager | x aot_eager |\n| --- | --- | --- | --- |")
    ratios = []
    for (kind, (make, shapes)), layout in itertools.product(NORMS.items(), LAYOUTS):
        for shape in shapes:
            if not re.search(pattern, name := f"{kind} {'x'.join(map(str, shape))} {layout}"):
                continue
            torch.compiler.reset()
            module, x = make(shape[1]), torch.randn(shape).contiguous(memory_format=LAYOUTS[layout])
            compiled = torch.compile(
                deepcopy(module), backend="stridewise", options={"strict": True}
            )
            # torch's own kernels, behind the same Python wrappers as ours.
            wrapped = torch.compile(deepcopy(module), backend="aot_eager")
            calls = (directions(each, x.requires_grad_()) for each in (compiled, module, wrapped))
            for direction, ours, *peers in zip(("forward", "backward"), *calls):
                speeds, times = zip(*(ratio(ours, theirs) for theirs in peers))
                ratios.append(speeds)
                cells = " | ".join(f"{speed:.2f}" for speed in speeds)
                print(f"| {name} {direction} | {times[0]:.0f} | {cells} |", flush=True)
    for peer, own in zip(("eager", "aot_eager"), zip(*ratios)):
        mean, behind = statistics.geometric_mean(own), sum(speed < 1 for speed in own)
        print(f"\n{mean:.2f}x {peer}; {behind} of {len(own)} behind, at worst {min(own):.2f}x")


class Sums(nn.Module):
    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [function(x) for function in SUMS.values()]


def errors_of(kernel: sw.Kernel, x: torch.Tensor) -> list[list[float]]:
    errors = []
    for function, ours in zip(SUMS.values(), kernel(x)):
        right = function(x.double())
        errors.append([float((each - right).norm() / right.norm()) for each in (ours, function(x))])
    return errors


def print_errors(most: int) -> None:
    """The median of several draws, relative to float64, in units of f32's rounding, 2 ** -24."""
    print("| Elements | Mean | " + " | ".join(f"{name}: ours, eager" for name in SUMS) + " |")
    print("| --- " * (2 + len(SUMS)) + "|")
    for elements in (10**4, 10**6 + 3, most):
        kernel = sw.compile(Sums(), (x := torch.empty(elements),))
        for mean in (0, 1, 100):
            draws = [
                errors_of(kernel, x.normal_(mean)) for _ in range(min(most // elements, 20) + 2)
            ]
            errors = torch.tensor(draws).median(0).values * 2**24
            cells = [f"{ours:.1f}, {theirs:.1f}" for ours, theirs in errors.tolist()]
            print(f"| {elements:,} | {mean} | " + " | ".join(cells) + " |", flush=True)


def print_costs() -> None:
    """Each beside the same program, built without the check."""

    def cost(program: sw.Program, args: tuple[torch.Tensor, ...], *check: object) -> float:
        with mock.patch.object(*check, lambda *_: None):
            unchecked = sw.Kernel(build(program, Compilation(resolve_target("cpu"))))
        return ratio(partial(unchecked, *args), partial(sw.compile(program), *args))[0]

    for tokens, width in (512, 768), (8192, 768), (65536, 64):
        args = (torch.randint(30_000, (tokens,)),)
        extra = cost(sw.export(nn.Embedding(30_000, width), args), args, AddChecks, "apply") - 1
        print(f"Index check, {tokens:,} rows of {width}: {extra:+.1%}", flush=True)


if __name__ == "__main__":
    main()
