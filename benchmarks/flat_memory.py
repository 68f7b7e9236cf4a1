"""Resident memory over many calls of a small model with `out=`."""

import argparse
import os
from pathlib import Path

import torch
from torch import nn

import stridewise as sw


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--target", default="cpu")
    arguments = parser.parse_args()

    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3), nn.Softmax(1)
    images = torch.randn(1, 3, 32, 32)
    kernel = sw.compile(nn.Sequential(*layers).eval(), (images,), target=arguments.target)
    result = kernel(images)
    for _ in range(100):
        kernel(images, out=result)
    before = resident_bytes()
    for _ in range(arguments.calls):
        kernel(images, out=result)
    print(f"Growth over {arguments.calls} calls: {(resident_bytes() - before) / 1024:.0f} KiB")


if __name__ == "__main__":
    main()
