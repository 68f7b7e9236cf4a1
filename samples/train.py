"""Trains a small network to tell stripes apart, through torch.compile: python samples/train.py"""

import torch
from torch import nn

STEPS, BATCH, SIZE = 30, 16, 16


def stripes() -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images, and whether the stripes in each are upright."""
    upright = torch.randint(2, (BATCH,))
    across = torch.randn(BATCH, 1, SIZE, 1).expand(-1, -1, -1, SIZE)
    images = torch.where(upright.view(-1, 1, 1, 1).bool(), across.transpose(2, 3), across)
    return torch.randn(BATCH, 3, SIZE, SIZE) + images, upright


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 2),
    )
    # The only line that knows of stridewise. Strict: no op of the model may be left to torch.
    compiled = torch.compile(model, backend="stridewise", options={"strict": True})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(1, STEPS + 1):
        images, labels = stripes()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(compiled(images), labels)
        loss.backward()
        optimizer.step()
        if step == 1 or step % 5 == 0:
            print(f"step {step:2}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
