"""A small U-Net. Try: stridewise run samples/unet.py:build"""

import torch
from torch import nn


def double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Up(nn.Module):
    """Doubles the resolution, and merges in the features from the way down."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.enlarge = nn.ConvTranspose2d(inputs, outputs, 2, stride=2)
        self.merge = double_conv(2 * outputs, outputs)

    def forward(self, x: torch.Tensor, skipped: torch.Tensor) -> torch.Tensor:
        return self.merge(torch.cat([skipped, self.enlarge(x)], dim=1))


class UNet(nn.Module):
    def __init__(self, classes: int = 2, width: int = 16) -> None:
        super().__init__()
        self.top = double_conv(3, width)
        self.middle = nn.Sequential(nn.MaxPool2d(2), double_conv(width, 2 * width))
        self.bottom = nn.Sequential(nn.MaxPool2d(2), double_conv(2 * width, 4 * width))
        self.to_middle = Up(4 * width, 2 * width)
        self.to_top = Up(2 * width, width)
        self.classifier = nn.Conv2d(width, classes, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        top = self.top(images)
        middle = self.middle(top)
        return self.classifier(self.to_top(self.to_middle(self.bottom(middle), middle), top))


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    """The model in eval mode, with random weights and statistics, and its example arguments."""
    torch.manual_seed(0)
    model = UNet()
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
    return model.eval(), (torch.randn(1, 3, 64, 64),)
