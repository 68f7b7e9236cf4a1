"""ResNet-50 in f32 beside eager torch, frozen Inductor and ONNX Runtime."""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

import engines
import torch
from checkpoints import load

import stridewise as sw
from stridewise.machine import keep_freed_memory
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE

LAST = torch.channels_last


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = load("AutoModelForImageClassification", "microsoft/resnet-50")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 8])
    arguments = parser.parse_args()
    keep_freed_memory()
    for batch in arguments.batches:
        with tempfile.TemporaryDirectory() as folder:
            compare(Logits().eval(), torch.randn(batch, 3, 224, 224), Path(folder, "model.onnx"))


@torch.no_grad()
def compare(model: torch.nn.Module, images: torch.Tensor, exported: Path) -> None:
    last_model, last = copy.deepcopy(model).to(memory_format=LAST), images.to(memory_format=LAST)
    kernels = {"NCHW": sw.compile(model, (images,)), "channels_last": sw.compile(model, (last,))}
    engines.export_onnx(model, [images], exported)
    calls = {
        "stridewise": partial(kernels["NCHW"], images),
        "stridewise, channels_last": partial(kernels["channels_last"], last),
        "eager, channels_last": partial(last_model, last),
        "Inductor, frozen": engines.inductor(copy.deepcopy(last_model), [last]),
        "ONNX Runtime": engines.onnx_runtime(exported, [images]),
    }
    expected = model(images)
    for way, call in calls.items():
        if (torch.as_tensor(call()) - expected).norm() > MODEL_TOLERANCE * expected.norm():
            raise SystemExit(f"{way} gives the wrong answer")
    timings = time_in_rounds(calls, Effort(seconds=1.5 * len(images) ** 0.7), pause=True)
    print(f"\n| Batch {len(images)} | ms | Our speed against it |\n| --- | --- | --- |")
    for way, timing in timings.items():
        ratio = timing.median_us / timings["stridewise"].median_us
        print(f"| {way} | {timing.median_us / 1e3:.1f} | {ratio:.2f}x |")
    for layout, kernel in kernels.items():
        manifest, copies = (
            kernel.artifact.manifest,
            [d.kind for d in kernel.dispatches].count("copy"),
        )
        share = manifest.arena_bytes / manifest.intermediate_bytes
        print(
            f"From {layout}: {copies} of {len(kernel.dispatches)} dispatches are copies; the arena "
            f"is {manifest.arena_bytes / 1e6:.1f} MB, {share:.0%} of the intermediates"
        )


if __name__ == "__main__":
    main()
