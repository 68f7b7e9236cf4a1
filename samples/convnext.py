"""A ConvNeXt block. Try: stridewise run samples/convnext.py:build"""

import torch
from torch import nn


class ConvNeXtBlock(nn.Module):
    """Its norm and linear layers work on the last axis, so it permutes there and back."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.widen = nn.Linear(channels, 4 * channels)
        self.activation = nn.GELU()
        self.narrow = nn.Linear(4 * channels, channels)
        self.scale = nn.Parameter(torch.rand(channels) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
        y = self.scale * self.narrow(self.activation(self.widen(y)))
        return x + y.permute(0, 3, 1, 2)


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    """The block in eval mode, with random weights, and its example arguments."""
    torch.manual_seed(0)
    model = ConvNeXtBlock(96)
    nn.init.uniform_(model.norm.weight, 0.5, 1.5)
    nn.init.normal_(model.norm.bias, std=0.1)
    return model.eval(), (torch.randn(1, 96, 56, 56),)
