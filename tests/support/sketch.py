"""The hand-written Hopper kernel that ours grew from, as a rival for benchmarks/cuda_kernels.py."""

import sys
from pathlib import Path

from ptx_events import count_events

from stridewise.passes.kernels.index import round_up

sys.path.append(str(Path(__file__).resolve().parents[3] / "shared" / "hopper"))

import conv
import emit

DIRECTIONS = {"features": "forward", "image": "input_grad", "filter": "weight_grad"}


def events(problem, schedule):
    """It takes only whole chunks of channels, 16 columns at a time, and a halo on all axes."""
    channels = (round_up(n, 8) for n in (problem.image_channels, problem.feature_channels))
    axes = zip(*((w.image, w.taps, w.stride, w.pad, w.dilation) for w in problem.windows))
    layer = conv.Problem(DIRECTIONS[problem.computes], problem.batch, *channels, *axes)
    rows, columns = schedule.block
    settings = schedule.stages, int(schedule.overlap), schedule.splits
    swap = schedule.swap != (problem.computes == "filter")
    its = conv.Schedule(rows, round_up(columns, 16), schedule.warps[0], *settings, swap)
    if schedule.halo:
        its = with_halo(layer, its)
    b = emit.Emitter(conv.buffers(layer, its))
    conv.convolve(b, layer, its)
    _, ptx = emit.compile_module(b.module())
    return count_events(ptx, "k", b.blocks, b.threads, b.shared_bytes, b.buffers)


def with_halo(layer, plain):
    """Unless it cannot have one, or hold it."""
    halo = conv.replace(plain, halo=True)
    try:
        blocks = [conv.Block(layer, halo, views) for views in conv.gemms(layer)]
    except AssertionError:
        return plain
    dense = layer.direction == "input_grad" or max(layer.stride) == 1
    return halo if dense and max(b.shared_bytes for b in blocks) < 226 * 1024 else plain
