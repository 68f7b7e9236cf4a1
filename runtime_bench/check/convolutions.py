"""Makes the check's convolutions: the speed suite, resized for the device, and random ones."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from stridewise.passes.signatures.conv import DIRECTIONS, ConvSignature
from stridewise.runtime_bench.workloads.reading import read_workload

SUITE = Path(__file__).with_name("conv.txt")
GPU_SCALE = 16
# With this many elements in a tensor, a case and its float64 reference fit in 8 GiB.
_MOST_ELEMENTS = 2**26
_FEW_CHANNELS, _FEW_PIXELS = 64, 9


def suite(workload: Path = SUITE) -> list[ConvSignature]:
    """Return each convolution of `workload`, channels-first and then channels-last."""
    signatures = []
    for case in read_workload([str(workload)]).cases:
        assert isinstance(case.signature, ConvSignature)
        spatial = "DHW"[2 - len(case.signature.input_shape) :]
        for layout in f"NC{spatial}", f"N{spatial}C":
            layouts: Any = dict.fromkeys(("input_layout", "weight_layout", "output_layout"), layout)
            signatures.append(replace(case.signature, **layouts))
    return signatures


def scaled(signature: ConvSignature, scale: int = GPU_SCALE) -> ConvSignature:
    """Return the convolution with a batch that is large enough to fill a GPU."""
    largest = max(spec.elements for spec in (*signature.arguments, *signature.results))
    while scale > 1 and largest * scale > _MOST_ELEMENTS:
        scale //= 2
    batch, *rest = signature.input_shape
    return replace(signature, input_shape=(batch * scale, *rest))


def shrunk(signature: ConvSignature) -> ConvSignature:
    """Return the convolution with few channels and pixels, for an emulated device."""
    (_, channels, *sides), (first, second, *taps) = signature.input_shape, signature.weight_shape
    groups = min(signature.groups, _FEW_CHANNELS * signature.groups // channels or 1)
    first, second = (min(n, _FEW_CHANNELS) for n in (first // signature.groups, second))
    channels = groups * (first if signature.transposed else second)
    return replace(
        signature,
        input_shape=(2, channels, *(min(side, _FEW_PIXELS) for side in sides)),
        weight_shape=(groups * first, second, *taps),
        groups=groups,
    )


def draw_layout(random: Random, rank: int) -> str:
    """Draw channels-first, channels-last or a random order, for `rank` spatial axes."""
    letters = "NC" + "DHW"[-rank:]
    common = [letters, "N" + letters[2:] + "C"]
    return random.choice([*common, "".join(random.sample(letters, len(letters)))])


def draw_signature(
    random: Random,
    dtypes: Sequence[Any] = ("float32", "float32", "float16", "bfloat16"),
    **fixed: Any,
) -> ConvSignature:
    """Draw a small convolution of any kind. Sizes are mostly odd, so that every axis has a tail."""
    rank = random.choice([1, 2, 2, 2, 3])
    groups, per_group = fixed.get("channels") or random.choice(
        [(1, (1, 3, 8, 19, 35)), (1, (5, 16, 24)), (2, (3, 9)), (12, (1,)), (19, (1, 2))]
    )
    channels, features = random.choice(per_group), random.choice(per_group)

    def per_axis(name: str, *choices: int) -> list[int]:
        return [fixed.get(name) or random.choice(choices) for _ in range(rank)]

    taps, stride = per_axis("taps", 1, 2, 3, 3, 4), per_axis("stride", 1, 1, 2, 3)
    dilation = per_axis("dilation", 1, 1, 1, 2)
    transposed = random.random() < 0.25
    padding: list[Any] = [random.choice([0, 1, 1, 2, (0, 1), (2, 1)]) for _ in range(rank)]
    slack = (0, 1, 4, 9, 18) if rank < 3 else (0, 2, 5)
    least = [5 if transposed else (t - 1) * d + 1 for t, d in zip(taps, dilation)]
    sizes = [size + random.choice(slack) for size in least]
    pair = (groups * channels, features) if transposed else (groups * features, channels)
    return ConvSignature(
        (random.choice([1, 2, 3]), groups * channels, *sizes),
        (*pair, *taps),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        bias=random.random() < 0.5,
        transposed=transposed,
        output_padding=[random.randrange(s) if transposed else 0 for s in stride],
        dtype=random.choice(dtypes),
        input_layout=fixed.get("layout", draw_layout)(random, rank),
        weight_layout=fixed.get("layout", draw_layout)(random, rank),
        output_layout=fixed.get("layout", draw_layout)(random, rank),
        direction=fixed.get("direction") or random.choice(DIRECTIONS),
    )
