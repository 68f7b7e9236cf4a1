"""Times GPU kernels with torch.profiler."""

import statistics
import time
from collections import defaultdict

import torch
from torch._C._autograd import DeviceType

from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices.clock import Call

_TRACE_MARGIN_SECONDS = 0.002


def trace_device(call: Call, calls: int) -> list[tuple[str, float]]:
    """Return the name and microseconds of all that the calls ran on the GPU, in order.

    It makes no difference whether torch or we launched it.
    """
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        # The profiler drops launches that its clock puts just outside the window.
        time.sleep(_TRACE_MARGIN_SECONDS)
        for _ in range(calls):
            call()
        time.sleep(_TRACE_MARGIN_SECONDS)
    events = [e for e in profiler.events() or () if e.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in events]


def device_microseconds(call: Call, calls: int = 10) -> float:
    """Return the GPU time of one call, summed over its kernels.

    A kernel counts with its median time, or with its mean total if a call launches it more than
    once.
    """
    by_name = defaultdict(list)
    for name, microseconds in trace_device(call, calls):
        by_name[name].append(microseconds)
    if not by_name:
        raise DeviceError("torch.profiler saw nothing run on the GPU")
    return sum(
        statistics.median(times) if len(times) <= calls else sum(times) / calls
        for times in by_name.values()
    )
