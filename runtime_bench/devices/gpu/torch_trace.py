"""What ran on a GPU, by torch's profiler."""

import statistics
import time
from collections import defaultdict

import torch
from torch._C._autograd import DeviceType

from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices.clock import Call

_TRACE_MARGIN_SECONDS = 0.002


def trace_device(call: Call, calls: int) -> list[tuple[str, float]]:
    """The name and microseconds of all that ran on the GPU, in order, whoever launched it."""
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
    """Of one call, all kernels together: the median of each, or its mean if it runs repeatedly."""
    by_name = defaultdict(list)
    for name, microseconds in trace_device(call, calls):
        by_name[name].append(microseconds)
    if not by_name:
        raise DeviceError("torch.profiler saw nothing run on the GPU")
    return sum(
        statistics.median(times) if len(times) <= calls else sum(times) / calls
        for times in by_name.values()
    )
