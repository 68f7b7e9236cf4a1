"""Times sw.ops.reorder_batched_ad_indices beside FBGEMM's, on synthetic batches."""

import itertools
import statistics
from functools import partial

import fbgemm_gpu  # noqa: F401
import torch

import stridewise as sw
from stridewise.machine import keep_freed_memory
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

TABLES = 20
# Requests, then the means of the ads in a request and of a segment's length.
SHAPES = [
    (20, 10, 8),
    (64, 10, 8),
    (8, 10, 50),
    (1024, 10, 2),
    (1024, 100, 2),
    (1024, 10, 8),
    (256, 100, 8),
    (512, 10, 50),
    (128, 100, 50),
    (64, 10, 400),
    (32, 100, 400),
]


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)])


def arguments(requests: int, ads: int, length: int, broadcast: bool, dtype: torch.dtype) -> tuple:
    """Both means are of uniform distributions that start at zero."""
    batch_offsets = offsets_of(torch.randint(0, 2 * ads + 1, (requests,), dtype=torch.int32))
    total = int(batch_offsets[-1])
    segments = TABLES * (requests if broadcast else total)
    lengths = torch.randint(0, 2 * length + 1, (segments,), dtype=torch.int32)
    reordered = sw.ops.reorder_batched_ad_lengths(lengths, batch_offsets, total, broadcast)
    before, after = offsets_of(lengths), offsets_of(reordered)
    values = torch.randint(0, 2**30, (int(before[-1]),), dtype=dtype)
    return before, values, after, batch_offsets, total, broadcast, int(after[-1])


def main() -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    print("| Requests, ads, length | Broadcast | dtype | MB | us | x FBGEMM | x baseline |")
    print("| --- " * 7 + "|")
    speeds: dict[str, list[float]] = {}
    variations = itertools.product((False, True), (torch.int32, torch.int64), SHAPES)
    for broadcast, dtype, shape in variations:
        given = arguments(*shape, broadcast, dtype)
        calls = {
            "ours": partial(sw.ops.reorder_batched_ad_indices, *given),
            "fbgemm": partial(torch.ops.fbgemm.reorder_batched_ad_indices, *given),
            "baseline": partial(sw.ops.reorder_batched_ad_indices, *given, variant="baseline"),
        }
        expected = calls["fbgemm"]()
        if not all(torch.equal(call(), expected) for call in calls.values()):
            raise SystemExit(f"the results differ for {shape}")
        timings = time_in_rounds(calls, Effort(0.15), pause=False)
        ours, fbgemm, baseline = (timing.median_us for timing in timings.values())
        segments = "short segments" if shape[2] < 10 else "long segments"
        size = "under 2 MB" if expected.nbytes < 2e6 else "from 2 MB"
        for group in "all", size, segments, "broadcast" if broadcast else "no broadcast":
            speeds.setdefault(group, []).append(fbgemm / ours)
        speeds.setdefault("all, against the baseline", []).append(baseline / ours)
        print(
            f"| {shape} | {broadcast} | {dtype} | {expected.nbytes / 1e6:.1f} | {ours:.0f} | "
            f"{fbgemm / ours:.2f} | {baseline / ours:.2f} |",
            flush=True,
        )
    for group, each in speeds.items():
        print(f"{group}: {statistics.geometric_mean(each):.2f}x, at worst {min(each):.2f}x")


if __name__ == "__main__":
    main()
