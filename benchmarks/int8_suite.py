"""Times the suite's forward convolutions in int8, channels-last, beside oneDNN's.

Both take uint8, and give uint8 through a scale for each channel. Both pack their weights once.
"""

import argparse
import statistics
from functools import partial

import torch
from torch import Tensor

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.passes.frontend.quantizing import along, dequantize, quantize
from stridewise.runtime_bench.check.convolutions import suite
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

SCALE, ZERO = 0.5, 128


def ratio(case: sw.ConvSignature) -> float:
    x, w = torch.randint(256, case.input_shape), torch.randint(-127, 128, case.weight_shape)
    x, w = x.movedim(1, -1).contiguous().byte().movedim(-1, 1), w.char()
    scales = (torch.rand(len(w)) + 1) / (400 * w[0].numel() ** 0.5)
    geometry = [list(each) for each in (case.stride, case.padding, case.dilation)]

    def ours(x: Tensor) -> Tensor:
        weights = dequantize(w, along(scales, 0, w), 0, torch.float32)
        y = torch.convolution(x.float(), weights, None, *geometry, False, [0], case.groups)
        return quantize(y / SCALE, ZERO, torch.uint8).movedim(1, -1).contiguous()

    onednn, zeros = torch.ops.onednn, torch.zeros(len(w), dtype=torch.int64)
    packed = onednn.qconv_prepack(w, scales, 1.0, 0, *geometry, case.groups, list(x.shape))
    settings = *geometry, case.groups, SCALE, ZERO, None, "none", [], ""
    theirs = partial(onednn.qconv_pointwise, x, 1.0, 0, packed, scales, zeros, None, *settings)
    kernel = sw.compile(ours, (x,))
    assert (kernel(x).int() - ours(x)).abs().max() <= 1
    own, other = time_in_rounds(
        {"": partial(kernel, x), "onednn": theirs}, Effort(0.3), True
    ).values()
    wrong = ((theirs().movedim(1, -1).int() - kernel(x)).abs() > 1).float().mean()
    cells = (
        case.name,
        f"{own.median_us:.0f}",
        f"{other.median_us / own.median_us:.2f}",
        f"{wrong:.0%}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return other.median_us / own.median_us


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    keep_freed_memory()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads")
    print("| Case | us | x oneDNN | oneDNN's results that are off by more than a step |")
    print("| --- " * 4 + "|")
    # torch does not expose oneDNN's transposed convolution in this way.
    cases = (each for each in suite()[1::2] if each.direction == "forward" and not each.transposed)
    ratios = list(map(ratio, cases))
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, and {min(ratios):.2f} at worst")


if __name__ == "__main__":
    main()
