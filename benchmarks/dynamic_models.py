"""Four kinds of model whose inputs change size, and how to draw those sizes."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as tf
from torch import Tensor, nn
from torch.nn import functional


class Changing(NamedTuple):
    model: nn.Module
    make: Callable[..., Tensor]
    example: tuple[int, ...]
    # For each of the example's sizes: its axis, its multiple, and the most of those to draw.
    axes: tuple[tuple[int, int, int], ...]

    def sizes(self, count: int) -> list[tuple[int, ...]]:
        """The smallest of all, each axis at its smallest, and then even draws."""
        draw, least = random.Random(0), tuple(unit for _, unit, _ in self.axes)
        found = [least]
        found += [(*self.example[:n], least[n], *self.example[n + 1 :]) for n in range(len(least))]
        while len(found := list(dict.fromkeys(found))) < count:
            found.append(tuple(unit * draw.randint(1, most) for _, unit, most in self.axes))
        return found[:count]


class Logits(nn.Module):
    def __init__(self, model: nn.Module, **settings: object) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, **self.settings).logits


class UNet(nn.Module):
    """Group norms, a transposed convolution on one way up, and resizing on the other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        pairs = (3, 1), (1, 2), (2, 4), (4, 2), (3, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs * width if number else 3, outputs * width, 3, padding=1),
                nn.GroupNorm(4, outputs * width),
                nn.SiLU(),
                nn.Conv2d(outputs * width, outputs * width, 3, padding=1),
                nn.SiLU(),
            )
            for number, (inputs, outputs) in enumerate(pairs)
        )
        self.enlarge = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        top = self.blocks[0](x)
        middle = self.blocks[1](functional.max_pool2d(top, 2))
        bottom = self.blocks[2](functional.avg_pool2d(middle, 2))
        middle = self.blocks[3](torch.cat([middle, self.enlarge(bottom)], 1))
        return self.head(
            self.blocks[4](torch.cat([top, functional.interpolate(middle, None, 2)], 1))
        )


def _images(batch: int, height: int, width: int) -> Tensor:
    return torch.randn(batch, 3, height, width)


def resnet(small: bool) -> Changing:
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16]} if small else {}
    sizes = {"hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", **sizes}
    config = tf.ResNetConfig(depths=[1, 1] if small else [2] * 4, num_labels=100, **sizes)
    model = Logits(tf.ResNetForImageClassification(config))
    return Changing(model, _images, (2, 144, 176), ((0, 1, 4), (2, 1, 256), (3, 1, 256)))


def unet(small: bool) -> Changing:
    return Changing(
        UNet(8 if small else 32), _images, (2, 72, 88), ((0, 1, 4), (2, 4, 32), (3, 4, 32))
    )


def vocoder(small: bool) -> Changing:
    """HiFi-GAN, at the width of its V2."""
    sizes = {"upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4]} if small else {}
    sizes |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]]} if small else {}
    config = tf.SpeechT5HifiGanConfig(
        upsample_initial_channel=32 if small else 128, initializer_range=0.05, **sizes
    )
    model = tf.SpeechT5HifiGan(config)
    return Changing(model, lambda n, t: torch.randn(n, t, 80), (2, 60), ((0, 1, 3), (1, 1, 120)))


def llm(small: bool) -> Changing:
    width = 64 if small else 512
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 4 * width}
    config = tf.LlamaConfig(
        num_hidden_layers=1 if small else 4, num_attention_heads=8, num_key_value_heads=2, **sizes
    )
    model = Logits(tf.LlamaForCausalLM(config), use_cache=False)
    return Changing(model, lambda *n: torch.randint(128, n), (2, 120), ((0, 1, 4), (1, 1, 256)))


MODELS = {make.__name__: make for make in (resnet, unet, vocoder, llm)}


def build(name: str, small: bool = False) -> Changing:
    torch.manual_seed(0)
    changing = MODELS[name](small)
    changing.model.eval()
    return changing
