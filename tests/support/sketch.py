"""The hand-written Hopper kernel that ours grew from, as a rival for benchmarks/cuda_kernels.py."""

import sys
from dataclasses import replace
from pathlib import Path

from ptx_events import count_events

from stridewise.passes.ir.index import round_up
from stridewise.passes.targets.cuda.heuristics import is_valid
from stridewise.passes.targets.registry import resolve_target

sys.path.append(str(Path(__file__).resolve().parents[3] / "shared" / "hopper"))

import conv
import emit

TARGET = resolve_target("cuda:sm_90")
DIRECTIONS = {"features": "forward", "image": "input_grad", "filter": "weight_grad"}


def events(problem, schedule):
    """It takes only whole chunks of channels, 16 columns at a time, and a halo on all axes."""
    channels = (round_up(n, 8) for n in (problem.image_channels, problem.feature_channels))
    axes = zip(*((w.image, w.taps, w.stride, w.pad, w.dilation) for w in problem.windows))
    layer = conv.Problem(DIRECTIONS[problem.computes], problem.batch, *channels, *axes)
    rows, columns = schedule.block
    common = replace(schedule, block=(rows, round_up(columns, 16)))
    if schedule.halo:
        whole = replace(common, halo=len(problem.windows))
        common = whole if is_valid(problem, TARGET, whole) else replace(common, halo=0)
    while common.stages > 2 and not is_valid(problem, TARGET, common):
        common = replace(common, stages=common.stages - 1, overlap=False)
    swap = common.swap != (problem.computes == "filter")
    settings = common.stages, int(common.overlap), common.splits, swap, bool(common.halo)
    its = conv.Schedule(*common.block, common.warps[0], *settings)
    b = emit.Emitter(conv.buffers(layer, its))
    conv.convolve(b, layer, its)
    _, ptx = emit.compile_module(b.module())
    return common, count_events(
        ptx, "k", (b.blocks, 1, 1), (b.threads, 1, 1), b.shared_bytes, [*map(range, b.buffers)]
    )
