"""Architectures at the sizes that a CPU serves: one image, two seconds of speech, 256 tokens."""

from collections.abc import Callable

import torch
import transformers as tf
from architectures import ARCHITECTURES, Built, FirstResult, images
from torch import Tensor, nn


def _layer(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class PartialStage(nn.Module):
    """Half of the channels go through a bottleneck, as in CSPNet."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        half = width // 2
        self.kept, self.taken = _layer(inputs, half), _layer(inputs, half)
        self.inner = nn.Sequential(_layer(half, half), _layer(half, half, 3))
        self.joined = _layer(width, width)

    def forward(self, x: Tensor) -> Tensor:
        taken = self.taken(x)
        return self.joined(torch.cat([self.kept(x), taken + self.inner(taken)], 1))


class Detector(nn.Module):
    """One stage, with a feature pyramid. It returns the 300 best scores of all classes."""

    def __init__(self, classes: int = 80) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(_layer(n // 2, n, 3, 2), PartialStage(n, n)) for n in (64, 128, 256, 512)
        )
        self.stem, self.pooled = _layer(3, 32, 3, 2), _layer(1024, 256)
        self.merges = nn.ModuleList([PartialStage(512, 128), PartialStage(256, 128)])
        self.heads = nn.ModuleList(
            nn.Sequential(_layer(n, 128, 3), nn.Conv2d(128, classes, 1)) for n in (256, 128, 128)
        )

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        top = levels.pop()
        pyramid = [self.pooled(torch.cat([top, nn.functional.max_pool2d(top, 5, 1, 2)], 1))]
        for merge in self.merges:
            larger = nn.functional.interpolate(pyramid[-1], scale_factor=2)
            pyramid.append(merge(torch.cat([larger, levels.pop()], 1)))
        scores = [head(x).permute(0, 2, 3, 1).flatten(1) for head, x in zip(self.heads, pyramid)]
        return torch.cat(scores, 1).sigmoid().topk(300).values


def _mobilenet() -> Built:
    model = tf.MobileNetV2Model(tf.MobileNetV2Config(initializer_range=0.1))
    return FirstResult(model), images(False, 1)


def _mobilevit() -> Built:
    model = tf.MobileViTModel(tf.MobileViTConfig(initializer_range=0.06))
    return FirstResult(model), (torch.randn(1, 3, 256, 256),)


def _segformer() -> Built:
    return FirstResult(tf.SegformerModel(tf.SegformerConfig())), (torch.randn(1, 3, 512, 512),)


def _served(name: str) -> Callable[[], Built]:
    def make() -> Built:
        model, args = ARCHITECTURES[name](False)
        length = {"wav2vec2": 32_000, "bert": 256, "gpt2": 256, "llama": 256}.get(name)
        return model, tuple((t[:1, :length] if length else t[:1]).clone() for t in args)

    return make


MODELS = {name: _served(name) for name in ARCHITECTURES} | {
    "mobilenet": _mobilenet,
    "mobilevit": _mobilevit,
    "segformer": _segformer,
    "detector": lambda: (Detector(), (torch.randn(1, 3, 416, 416),)),
}


def build(name: str) -> Built:
    torch.manual_seed(0)
    model, args = MODELS[name]()
    return model.eval(), args
