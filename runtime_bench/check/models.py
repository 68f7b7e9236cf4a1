"""The check's models, written in plain torch so that it needs no other package and no download."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stridewise.passes.frontend.examples import Example


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Any:
        return self.layers(x) + self.shortcut(x)


def _conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, gain: float = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    norm = nn.BatchNorm2d(outputs)
    # With torch's defaults the signal fades and batch norm is the identity, which hides mistakes.
    nn.init.kaiming_normal_(conv.weight)
    nn.init.uniform_(norm.weight, 0.5 * gain, gain)
    nn.init.normal_(norm.bias, std=0.1)
    norm.state_dict()["running_mean"].normal_(std=0.1)
    norm.state_dict()["running_var"].uniform_(0.8, 1.5)
    return nn.Sequential(conv, norm)


def resnet(width: int, depths: Sequence[int], batch: int, side: int) -> tuple[nn.Module, Tensor]:
    """Return a ResNet of bottleneck blocks, and images. Depths of 3, 4, 6, 3 give ResNet-50."""
    layers, channels = [_conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        inner = width << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            residual = _Residual(
                *(_conv_norm(channels, inner, 1), nn.ReLU()),
                *(_conv_norm(inner, inner, 3, stride), nn.ReLU()),
                _conv_norm(inner, 4 * inner, 1, gain=0.4),
                shortcut=None if block else _conv_norm(channels, 4 * inner, 1, stride),
            )
            layers, channels = [*layers, residual, nn.ReLU()], 4 * inner
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 2 * width)
    return nn.Sequential(*layers, *head), torch.randn(batch, 3, side, side)


class _AttentionLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(width // 64, 2)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _mlp(width: int) -> list[nn.Module]:
    hidden = 4 * width
    return [nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]


def transformer(width: int, depth: int, batch: int, tokens: int) -> tuple[nn.Module, Tensor]:
    """Return GPT-2's blocks, and embedded tokens."""
    blocks: list[nn.Module] = []
    for _ in range(depth):
        blocks.append(_Residual(nn.LayerNorm(width), _AttentionLayer(width)))
        blocks.append(_Residual(*_mlp(width)))
    return nn.Sequential(*blocks, nn.LayerNorm(width)), torch.randn(batch, tokens, width)


class _OnPixels(nn.Sequential):
    def forward(self, input: Tensor) -> Any:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)  # type: ignore[no-untyped-call]


def convnext(width: int, depth: int, batch: int, side: int) -> tuple[nn.Module, Tensor]:
    """Return the stem and the first stage of a ConvNeXt, and images."""
    blocks = (
        _Residual(nn.Conv2d(width, width, 7, padding=3, groups=width), _OnPixels(*_mlp(width)))
        for _ in range(depth)
    )
    return nn.Sequential(nn.Conv2d(3, width, 4, 4), *blocks), torch.randn(batch, 3, side, side)


class _Level(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.enter, self.leave = (
            nn.Sequential(nn.Conv2d(n, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU())
            for n in (width, 2 * width)
        )
        self.lower = nn.Sequential(
            nn.Conv2d(width, 2 * width, 3, 2, 1),
            _Level(2 * width, depth - 1) if depth > 1 else nn.SiLU(),
            nn.ConvTranspose2d(2 * width, width, 4, 2, 1),
        )

    def forward(self, x: Tensor) -> Any:
        skip = self.enter(x)
        return self.leave(torch.cat([skip, self.lower(skip)], 1))


def unet(width: int, depth: int, batch: int, side: int) -> tuple[nn.Module, Tensor]:
    """Return a U-Net with group norms, and images."""
    model = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), _Level(width, depth))
    return model, torch.randn(batch, 3, side, side)


def example_of(
    build: Callable[..., tuple[nn.Module, Tensor]],
    sizes: Sequence[Any],
    dtype: torch.dtype,
    dynamic_axes: Sequence[int] = (),
) -> Example:
    """Build a model for inference. Its images are channels-last, which is cuDNN's best layout."""
    model, x = build(*sizes)
    if x.dim() == 4:
        x = x.contiguous(memory_format=torch.channels_last)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    shapes = (dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),) if dynamic_axes else None
    return Example(build.__name__, model.to(dtype).eval(), (x.to(dtype),), {}, shapes)
