"""MobileNet's inverted-residual blocks. Try: stridewise run samples/mobilenet.py:build"""

import torch
from torch import nn


class InvertedResidual(nn.Module):
    """Widen, filter each channel on its own, and narrow again."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, activation: type[nn.Module]
    ) -> None:
        super().__init__()
        wide = 6 * inputs
        self.widen = nn.Sequential(
            nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide), activation()
        )
        self.depthwise = nn.Sequential(
            nn.Conv2d(wide, wide, size, stride, size // 2, groups=wide, bias=False),
            nn.BatchNorm2d(wide),
            activation(),
        )
        self.narrow = nn.Sequential(
            nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        )
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.narrow(self.depthwise(self.widen(x)))
        return x + y if self.residual else y


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    """The model in eval mode, with random weights and statistics, and its example arguments."""
    torch.manual_seed(0)
    model = nn.Sequential(
        InvertedResidual(24, 24, 3, 1, nn.ReLU6),
        InvertedResidual(24, 32, 3, 2, nn.ReLU6),
        InvertedResidual(32, 32, 5, 1, nn.Hardswish),
        InvertedResidual(32, 64, 3, 2, nn.Hardswish),
        InvertedResidual(64, 64, 3, 1, nn.SiLU),
    )
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            # Fresh batch norm is the identity, which would hide a mistake in folding it.
            nn.init.normal_(layer.running_mean, std=0.1)
            nn.init.uniform_(layer.running_var, 0.5, 1.5)
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, std=0.1)
        elif isinstance(layer, nn.Conv2d):
            # With torch's default the signal fades, and the result hardly depends on the input.
            nn.init.kaiming_normal_(layer.weight)
    return model.eval(), (torch.randn(1, 24, 56, 56),)
