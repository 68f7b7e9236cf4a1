"""Times pretrained models that ONNX Runtime has quantized, beside it and OpenVINO on the same file.

Each result is held against the float model's, beside ONNX Runtime's own.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import engines
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn import functional

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

MINILM = "Xenova/all-MiniLM-L6-v2"
# Each entry is a checkpoint, and the form in which it is quantized.
MODELS = {
    "resnet18-qdq": ("timm/resnet18.a1_in1k", "qdq"),
    "resnet50-qdq": ("microsoft/resnet-50", "qdq"),
    "resnet50-qoperator": ("timm/resnet50.a1_in1k", "qoperator"),
    "mobilenet-qdq": ("timm/mobilenetv2_100.ra_in1k", "qdq"),
    "minilm-own": (MINILM, "own"),
    "distilbert-dynamic": ("distilbert/distilbert-base-uncased", "dynamic"),
    "bert-qdq": ("google-bert/bert-base-uncased", "qdq"),
    "vit-dynamic": ("google/vit-base-patch16-224", "dynamic"),
    "dinov2-qdq": ("facebook/dinov2-small", "qdq"),
}
TOKENS, SAMPLES = 128, 8


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        mask = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
        return self.model(x, **mask)[0]


def sample(checkpoint: str, seed: int) -> list[Tensor]:
    """Returns tokens, or an image with detail at every scale, as photographs have."""
    draw = torch.Generator().manual_seed(seed)
    if "bert" in checkpoint or checkpoint == MINILM:
        tokens = torch.randint(1000, 20000, (1, TOKENS), generator=draw)
        return [tokens, *[torch.ones_like(tokens), 0 * tokens] * (checkpoint == MINILM)]
    levels = (torch.randn(1, 3, side, side, generator=draw) for side in (4, 14, 56, 224))
    return [sum(functional.interpolate(each, 224, mode="bilinear") for each in levels) / 2]


def float_file(checkpoint: str, folder: Path) -> Path:
    import timm
    import transformers

    if checkpoint == MINILM:
        return Path(hf_hub_download(MINILM, "onnx/model.onnx"))
    if not (path := folder / f"{checkpoint.replace('/', '-')}.onnx").exists():
        if checkpoint.startswith("timm/"):
            model = timm.create_model(f"hf_hub:{checkpoint}", pretrained=True)
        else:
            model = FirstResult(transformers.AutoModel.from_pretrained(checkpoint))
        with warnings.catch_warnings(action="ignore"):
            example = tuple(sample(checkpoint, 0))
            torch.onnx.export(model.eval(), example, path, input_names=["x"], dynamo=False)
    return path


def quantized_file(name: str, plain: Path, folder: Path) -> Path:
    from onnxruntime import quantization as q
    from onnxruntime.quantization.shape_inference import quant_pre_process

    (checkpoint, form), path = MODELS[name], folder / f"{name}.onnx"
    if form == "own":
        return Path(hf_hub_download(checkpoint, "onnx/model_quantized.onnx"))
    if path.exists():
        return path
    feeds = ({"x": sample(checkpoint, seed)[0].numpy()} for seed in range(100, 100 + SAMPLES))
    reader: Any = argparse.Namespace(get_next=lambda: next(feeds, None))
    # A transformer's residuals have outliers, so people quantize only its products.
    kinds = None if "net" in name else ["MatMul"]
    quant_pre_process(plain, path, skip_symbolic_shape=True)
    if form == "dynamic":
        q.quantize_dynamic(path, path, op_types_to_quantize=kinds, per_channel=True)
    else:
        style = q.QuantFormat.QDQ if form == "qdq" else q.QuantFormat.QOperator
        settings = {"per_channel": True, "activation_type": q.QuantType.QUInt8}
        settings["extra_options"] = {"MatMulConstBOnly": True}
        q.quantize_static(path, path, reader, style, op_types_to_quantize=kinds, **settings)
    return path


def distance(found: Sequence[Any], wanted: Sequence[Any]) -> float:
    ours, theirs = (torch.stack(list(map(torch.as_tensor, each))) for each in (found, wanted))
    return float((ours - theirs).norm() / theirs.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from {', '.join(MODELS)}")
    parser.add_argument("--keep", type=Path, help="a folder in which the files stay")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    keep_freed_memory()
    torch.set_grad_enabled(False)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads")
    print("| File | Compile, s | ms | x ONNX Runtime | x OpenVINO | Distance | ONNX Runtime's |")
    print("| --- " * 7 + "|")
    ratios, is_far = [], False
    for name in arguments.names or MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            checkpoint, folder = MODELS[name][0], arguments.keep or Path(temporary)
            path = quantized_file(name, plain := float_file(checkpoint, folder), folder)
            samples, started = [sample(checkpoint, n) for n in range(SAMPLES)], time.perf_counter()
            kernel = sw.compile(path, samples[0])
            cells = [name, f"{time.perf_counter() - started:.0f}"]
            wanted, theirs = (
                [engines.onnx_runtime(p, x)() for x in samples] for p in (plain, path)
            )
            errors = distance([kernel(*x) for x in samples], wanted), distance(theirs, wanted)
            is_far |= errors[0] > 1.25 * errors[1]
            calls = {
                "": partial(kernel, *samples[0]),
                "ort": engines.onnx_runtime(path, samples[0]),
            }
            # OpenVINO does not read ONNX Runtime's own QOperator nodes.
            if MODELS[name][1] != "qoperator":
                calls["openvino"] = engines.openvino(path, samples[0])
            ours, *others = (t.median_us for t in time_in_rounds(calls, Effort(1.5), True).values())
        ratios.append(min(others) / ours)
        cells += [f"{ours / 1e3:.1f}", *[*(f"{each / ours:.2f}" for each in others), ""][:2]]
        print(f"| {' | '.join([*cells, *(f'{each:.3f}' for each in errors)])} |", flush=True)
    print(f"Against the better peer: {statistics.geometric_mean(ratios):.2f} (geometric mean)")
    raise SystemExit(is_far)


if __name__ == "__main__":
    main()
