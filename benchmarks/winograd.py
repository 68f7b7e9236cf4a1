"""What it costs to bound Winograd's errors, beside the same kernels built without that guard."""

import argparse
import functools
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from cases import suite
from norms import ratio

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.passes.compiler.driver import build
from stridewise.passes.targets.cpu import staging
from stridewise.passes.targets.cpu.magnitudes import Bounds
from stridewise.passes.targets.cpu.redoing import Redo
from stridewise.passes.targets.registry import resolve_target
from stridewise.passes.transforms.base import Compilation

GUARD = (staging, "measure"), (Bounds, "take"), (Bounds, "mark"), (Redo, "where_not_finite")


@functools.cache
def both_kernels(case: sw.ConvSignature) -> tuple[sw.Kernel, sw.Kernel] | None:
    """Without the guard and with it, unless the case has plain sums."""
    guarded = sw.compile(case)
    if not any("winograd" in (each.schedule or "") for each in guarded.dispatches):
        return None
    with ExitStack() as patches:
        for part in GUARD:
            patches.enter_context(mock.patch.object(*part, lambda *_: None))
        return sw.Kernel(build(sw.export(case), Compilation(resolve_target("cpu")))), guarded


def print_costs(
    title: str, cases: Sequence[tuple[sw.ConvSignature, Sequence[torch.Tensor] | None]]
) -> None:
    costs = []
    for case, args in cases:
        if kernels := both_kernels(case):
            given = kernels[0].upload(*(args or case.sample_args()))
            costs.append(ratio(*(partial(kernel, *given) for kernel in kernels), 0.25)[0])
            print(f"  {case.name}: {costs[-1] - 1:+.1%}", flush=True)
    own = statistics.geometric_mean(costs)
    whole = own ** (len(costs) / len(cases))
    print(f"{title}: {own - 1:+.1%} of {len(costs)} cases, {whole - 1:+.1%} of all {len(cases)}")


def resnet_layers(photo: Path) -> list[tuple[sw.ConvSignature, Sequence[torch.Tensor]]]:
    """Each convolution of a pretrained ResNet-50, in all directions, on a photo's activations."""
    import numpy as np
    from checkpoints import load
    from PIL import Image

    pixels = torch.from_numpy(np.array(Image.open(photo).convert("RGB").resize((224, 224))))
    x = ((pixels / 255 - 0.45) / 0.225).permute(2, 0, 1)[None].requires_grad_()
    model, calls, layers = load("AutoModelForImageClassification", "microsoft/resnet-50"), [], []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda own, args, y: calls.append((own, args[0], y)))
    logits = model(x).logits
    loss = torch.nn.functional.cross_entropy(logits, logits.argmax(1))
    for (layer, x, _), dy in zip(calls, torch.autograd.grad(loss, [y for *_, y in calls])):
        x, w = x.detach(), layer.weight.detach()
        settings = {"stride": layer.stride, "padding": layer.padding, "layout": "NHWC"}
        for direction, args in {
            "forward": (x, w),
            "input_grad": (dy, w),
            "weight_grad": (dy, x),
        }.items():
            layers.append(
                (sw.ConvSignature(x.shape, w.shape, direction=direction, **settings), args)
            )
    return layers


def print_uneven() -> None:
    for direction in "forward", "input_grad", "weight_grad":
        case = sw.ConvSignature((1, 64, 56, 56), (64, 64, 3, 3), padding=1, direction=direction)
        kernels = sw.compile(case), sw.compile(case, winograd=False)
        fills = {"half zeros": (slice(9, 49), 0), "one pixel of 1e6": (slice(21, 22), 1e6)}
        for name, (block, fill) in (fills | {"half 1e6": (slice(9, 49), 1e6)}).items():
            args = case.sample_args()
            args[0][..., block, block] = fill
            speed = ratio(*(partial(kernel, *args) for kernel in kernels))[0]
            print(f"{direction}, {name}: {speed:.2f}x the speed of winograd=False", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", choices=("suite", "resnet", "uneven"))
    parser.add_argument("--filter", default="", help="a regular expression for the suite's names")
    parser.add_argument("--photo", type=Path, help="any photo, for resnet")
    given = parser.parse_args()
    keep_freed_memory()
    print(cpu_name())
    if given.inputs == "suite":
        print_costs("Random inputs", [(case, None) for case in suite(pattern=given.filter)])
    elif given.inputs == "uneven":
        print_uneven()
    elif given.photo:
        print_costs("ResNet-50", resnet_layers(given.photo))
    else:
        parser.error("resnet needs --photo")


if __name__ == "__main__":
    main()
