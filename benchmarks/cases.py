"""The cases that benchmarks share, and how their ratios are summed up."""

import re
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

import stridewise as sw
from stridewise.runtime_bench.check import convolutions
from stridewise.runtime_bench.check.convolutions import SUITE

Group = Callable[[sw.ConvSignature], bool]


def channels_last(signature: sw.ConvSignature) -> bool:
    return signature.input_layout.endswith("C")


def dense_channels_last(signature: sw.ConvSignature) -> bool:
    return signature.groups == 1 and channels_last(signature)


GROUPS: Mapping[str, Group] = {
    "all": lambda s: True,
    "forward": lambda s: s.direction == "forward",
    "input gradient": lambda s: s.direction == "input_grad",
    "weight gradient": lambda s: s.direction == "weight_grad",
    "NCHW": lambda s: not channels_last(s),
    "NHWC": channels_last,
    "dense NCHW": lambda s: s.groups == 1 and not channels_last(s),
    "dense NHWC": dense_channels_last,
    "dense NHWC forward": lambda s: (
        dense_channels_last(s) and s.direction == "forward" and not s.transposed
    ),
}


def suite(workload: Path = SUITE, pattern: str = "") -> list[sw.ConvSignature]:
    """Each case of `workload` channels-first and channels-last, if its name matches `pattern`."""
    return [each for each in convolutions.suite(workload) if re.search(pattern, each.name)]


def print_means(ratios: Mapping[sw.ConvSignature, float], against: str) -> None:
    print(f"\n| Against {against} | Cases | Geometric mean | Worst |\n| --- | --- | --- | --- |")
    for name, belongs in GROUPS.items():
        if chosen := [ratio for signature, ratio in ratios.items() if belongs(signature)]:
            mean = statistics.geometric_mean(chosen)
            print(f"| {name} | {len(chosen)} | {mean:.2f}x | {min(chosen):.2f}x |")
