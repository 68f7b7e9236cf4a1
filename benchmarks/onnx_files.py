"""Compiles ONNX files once, checks each against ONNX Runtime at ten sizes, and times both."""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import architectures
import cpu_architectures
import engines
import onnx
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

SIZES, TOLERANCES = 10, {torch.float32: 1e-4, torch.float16: 1e-2}


class File(NamedTuple):
    path: Path
    # Gives the inputs at each size. Size 0 is the example, which is timed.
    inputs: Callable[[int], Sequence[Tensor]]
    # The module that it was exported from, with its dynamic axes.
    source: tuple[nn.Module, Any] | None = None
    precision: torch.dtype = torch.float32


def sentences(size: int) -> list[Tensor]:
    batch, length = 1 + size % 3, [128, 1, 2, 7, 12, 33, 64, 100, 255, 512][size]
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return [torch.randint(1000, 30000, (batch, length)), mask, torch.zeros_like(mask)]


def minilm(form: str, folder: Path) -> File:
    from onnxruntime.transformers import float16, optimizer

    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if form == "f16":
        narrow = float16.convert_float_to_float16(onnx.load(path), keep_io_types=True)
        onnx.save(narrow, path := folder / "minilm-f16.onnx")
        return File(path, sentences, precision=torch.float16)
    if form == "fused":
        fused = optimizer.optimize_model(str(path), "bert", 12, 384, opt_level=0)
        fused.save_model_to_file(str(path := folder / "minilm-fused.onnx"))
    return File(path, sentences)


def piper(_: Path) -> File:
    def phonemes(size: int) -> list[Tensor]:
        length = [81, 1, 3, 9, 17, 30, 45, 64, 121, 200][size]
        scales = torch.tensor([0, 1 + size / 20, 0])
        return [torch.randint(3, 130, (1, length)), torch.tensor([length]), scales]

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return File(Path(hf_hub_download("rhasspy/piper-voices", name)), phonemes)


class Tagger(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(128, width), nn.Linear(width, 16)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(2 * width, width, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tags(self.gru(self.lstm(self.words(tokens))[0])[0])


class Masked(nn.Module):
    """Without a mask, transformers calls an op that the old exporter does not have."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.model = inner.model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)[0]


# What each architecture's axes beyond the batch grow by, from one size to the next.
IMAGE, TEXT = {2: 32, 3: 32}, {1: -3}
STEPS = {"resnet": IMAGE, "regnet": IMAGE, "convnext": IMAGE, "mobilenet": {}, "vit": {}}
STEPS |= {"whisper": {}, "wav2vec2": {1: 37}, "bert": TEXT, "gpt2": TEXT, "llama": TEXT}
STEPS |= {"tagger": TEXT}


def exported(name: str, dynamo: bool, small: bool, folder: Path) -> File:
    torch.manual_seed(0)
    if name == "tagger":
        model, x = (
            Tagger(32 if small else 256).eval(),
            torch.randint(128, (1, 32 if small else 128)),
        )
    elif small and name in architectures.ARCHITECTURES:
        model, (x,) = architectures.build(name, True, torch.float32)
    else:
        model, (x,) = cpu_architectures.build(name)
    if name in ("gpt2", "llama"):
        model = Masked(model).eval()
    # The new exporter fixes a recurrent layer's length.
    steps = {} if name == "tagger" and dynamo else STEPS[name]

    def inputs(size: int) -> list[Tensor]:
        shape = [1 + size % 3, *x.shape[1:]]
        for axis, step in steps.items():
            shape[axis] += step * (size if step < 0 else size % (axis + 1))
        return [torch.randn(shape) if x.is_floating_point() else torch.randint(2, 128, shape)]

    axes, path = [0, *steps], folder / f"{name}-{'dynamo' if dynamo else 'script'}.onnx"
    shapes = (dict.fromkeys(axes, torch.export.Dim.AUTO),)
    shapes = (shapes,) if isinstance(model, architectures.FirstResult) else shapes
    how = {"dynamic_axes": {"x": {axis: f"n{axis}" for axis in axes}}, "input_names": ["x"]}
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            how = {"dynamic_shapes": shapes, "verbose": False} if dynamo else how
            torch.onnx.export(model, tuple(inputs(int(dynamo))), path, dynamo=dynamo, **how)
    return File(path, inputs, (model, shapes))


def error_of(kernel: Any, file: File, size: int) -> float:
    inputs = file.inputs(size)
    ours, theirs = kernel(*inputs), torch.from_numpy(engines.onnx_runtime(file.path, inputs)())
    ours = ours[0] if isinstance(ours, tuple) else ours
    return float((ours - theirs).norm() / theirs.norm()) if ours.shape == theirs.shape else 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as minilm-f32, piper or bert-dynamo")
    parser.add_argument("--small", action="store_true", help="check small versions, untimed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", type=int, default=SIZES)
    parser.add_argument("--torch", action="store_true", help="also compile each from its module")
    parser.add_argument("--keep", type=Path, help="a folder in which the exports stay")
    arguments = parser.parse_args()
    files = {f"minilm-{form}": partial(minilm, form) for form in ("f32", "f16", "fused")}
    files = {} if arguments.small else files | {"piper": piper}
    for name in STEPS:
        for way in "script", "dynamo":
            files[f"{name}-{way}"] = partial(exported, name, way == "dynamo", arguments.small)

    keep_freed_memory()
    torch.set_grad_enabled(False)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, {arguments.device}")
    print("| File | Compile, s | Worst error | ms | x ONNX Runtime | x ours from torch |")
    print("| --- " * 6 + "|")
    ratios, wrong = [], False
    for name in arguments.names or files:
        with tempfile.TemporaryDirectory() as folder:
            file = files[name](arguments.keep or Path(folder))
            inputs, started = file.inputs(0), time.perf_counter()
            kernel = sw.compile(file.path, inputs, device=arguments.device)
            cells = [name, f"{time.perf_counter() - started:.0f}"]
            error = max(error_of(kernel, file, size) for size in range(arguments.sizes))
            wrong |= not error <= TOLERANCES[file.precision]
            cells.append(f"{error:.0e}")
            if not arguments.small:
                calls = {
                    "": partial(kernel, *inputs),
                    "ort": engines.onnx_runtime(file.path, inputs),
                }
                if file.source and arguments.torch:
                    twin = sw.compile(file.source[0], inputs, dynamic_shapes=file.source[1])
                    calls["torch"] = partial(twin, *inputs)
                ours, *others = (
                    t.median_us for t in time_in_rounds(calls, Effort(1.5), True).values()
                )
                cells += [f"{ours / 1e3:.1f}", *(f"{each / ours:.2f}" for each in others)]
                ratios.append(others[0] / ours)
        print(f"| {' | '.join(cells)} |", flush=True)
    if ratios:
        print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} | |")
    raise SystemExit(wrong)


if __name__ == "__main__":
    main()
