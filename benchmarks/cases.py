"""The cases that benchmarks share, and how their ratios are summed up."""

import re
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import stridewise as sw
from stridewise.runtime_bench.workloads.reading import read_workload

SUITE = Path(__file__).with_name("conv.txt")
GPU_SCALE = 16
# With this many elements in a tensor, a case and its float64 reference fit in 8 GiB.
MOST_ELEMENTS = 2**26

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
    signatures = []
    for case in read_workload([str(workload)]).cases:
        assert isinstance(case.signature, sw.ConvSignature)
        spatial = "DHW"[2 - len(case.signature.input_shape) :]
        for layout in f"NC{spatial}", f"N{spatial}C":
            layouts = dict.fromkeys(("input_layout", "weight_layout", "output_layout"), layout)
            signatures.append(replace(case.signature, **layouts))
    return [signature for signature in signatures if re.search(pattern, signature.name)]


def scaled(signature: sw.ConvSignature, scale: int = GPU_SCALE) -> sw.ConvSignature:
    """With a batch that fills a GPU."""
    largest = max(spec.elements for spec in (*signature.arguments, *signature.results))
    while scale > 1 and largest * scale > MOST_ELEMENTS:
        scale //= 2
    batch, *rest = signature.input_shape
    return replace(signature, input_shape=(batch * scale, *rest))


def print_means(ratios: Mapping[sw.ConvSignature, float], against: str) -> None:
    print(f"\n| Against {against} | Cases | Geometric mean | Worst |\n| --- | --- | --- | --- |")
    for name, belongs in GROUPS.items():
        if chosen := [ratio for signature, ratio in ratios.items() if belongs(signature)]:
            mean = statistics.geometric_mean(chosen)
            print(f"| {name} | {len(chosen)} | {mean:.2f}x | {min(chosen):.2f}x |")
