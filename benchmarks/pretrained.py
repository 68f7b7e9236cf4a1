"""Compiles pretrained models from the Hugging Face hub, and compares them with eager torch."""

import argparse
import time
from functools import partial

import torch
import transformers
from torch.utils import _pytree as pytree

import stridewise as sw
from stridewise.machine import keep_freed_memory
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE

INPUT_SHAPES = {
    "microsoft/resnet-50": (1, 3, 224, 224),
    "facebook/dinov2-small": (1, 3, 224, 224),
    "openai/whisper-tiny": (1, 80, 3000),
}


def load(name: str) -> torch.nn.Module:
    if "resnet" in name:
        return transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    model = transformers.AutoModel.from_pretrained(name).eval()
    return model.get_encoder() if "whisper" in name else model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=INPUT_SHAPES, help=", ".join(INPUT_SHAPES))
    parser.add_argument("--kernels", action="store_true", help="print each model's profile")
    arguments = parser.parse_args()

    keep_freed_memory()
    torch.manual_seed(0)
    print("| Model | Relative error | Compile s | ms | x eager |\n" + "| --- " * 5 + "|")
    errors = []
    for name in arguments.names:
        model, x = load(name), torch.randn(INPUT_SHAPES[name])
        started = time.perf_counter()
        fast = sw.compile(model, (x,))
        seconds = time.perf_counter() - started
        calls = {"ours": partial(fast, x), "eager": partial(model, x)}
        with torch.no_grad():
            pairs = zip(*(pytree.tree_leaves(call()) for call in calls.values()), strict=True)
            errors.append(max(float((a - b).norm() / b.norm()) for a, b in pairs))
            ours, eager = (t.median_us for t in time_in_rounds(calls, Effort(2), False).values())
        print(
            f"| {name} | {errors[-1]:.1e} | {seconds:.0f} | {ours / 1e3:.0f} | {eager / ours:.2f} |"
        )
        if arguments.kernels:
            print(sw.profile(fast, (x,)))
    raise SystemExit(not all(error <= MODEL_TOLERANCE for error in errors))


if __name__ == "__main__":
    main()
