"""A network that compiles in seconds. Try: stridewise run samples/tiny.py:build"""

import torch
from torch import nn


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    """A module in eval mode, and its example arguments."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU()).eval(), (torch.randn(1, 3, 8, 8),)
