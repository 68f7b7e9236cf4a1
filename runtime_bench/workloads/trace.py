"""Reads a torch.profiler trace. It is streamed, and only a few numbers are kept for each call."""

import re
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import ijson
import numpy as np

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.profiles.results import Recorded
from stridewise.runtime_bench.workloads import limits
from stridewise.runtime_bench.workloads.aten import COLUMNS
from stridewise.runtime_bench.workloads.aten_ops import TRACED, UNIMPLEMENTED, read_call
from stridewise.runtime_bench.workloads.collector import Collector
from stridewise.runtime_bench.workloads.lines import Text
from stridewise.runtime_bench.workloads.outcome import Broken, Found, Outcome, Unimplemented
from stridewise.runtime_bench.workloads.trace_bounds import BoundedTrace

_OBJECT = re.compile(r'\s*\{.*"(traceEvents|schemaVersion|deviceProperties)"\s*:', re.DOTALL)
_LIST = re.compile(r'\s*\[\s*\{.*"ph"\s*:', re.DOTALL)
_GPU_NAME = re.compile(r'"deviceProperties"\s*:\s*\[\s*\{[^}]*?"name"\s*:\s*"([^"\\]+)"')
_OPS, _GPU_EVENTS = ("cpu_op", "operator"), ("kernel", "gpu_memset", "gpu_memcpy")
_LAUNCHES = ("aten::cudnn_", "aten::miopen_", "cudaLaunch", "hipLaunch")
_HOW = "record it with torch.profiler.profile(record_shapes=True), then export_chrome_trace"


def is_trace(start: str) -> bool:
    """Return whether the beginning of a file looks like a Chrome trace in JSON."""
    return bool(_OBJECT.match(start) or _LIST.match(start))


def read_trace(text: Text, collector: Collector) -> None:
    """Add each distinct call of a trace to `collector`, with its count and its median time."""
    trace, problem = _Trace(collector.source), None
    prefix = "item" if _LIST.match(text.start) else "traceEvents.item"
    try:
        for event in ijson.items(BoundedTrace(text), prefix, use_float=True):
            try:
                trace.take(event)
            except InvalidValueError:
                raise
            except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
                problem = "some events lack a name, a time or arguments of the usual types"
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        problem = f"the trace is cut off or damaged ({cause}), so later calls are missing"
    if not (trace.outcomes or problem):
        lack = "no shapes" if trace.shapeless else "no convolution, matmul, attention or norm"
        raise InvalidValueError(f"{collector.source} is a trace with {lack}: {_HOW}")
    gpu = _GPU_NAME.search(text.start)
    for outcome in trace.counted(gpu[1] if gpu else "a GPU", collector):
        collector.add(None, [outcome])
    if trace.shapeless:
        collector.warn(None, f"{trace.shapeless:,} calls have no shapes, and are left out")
    if problem:
        collector.add(None, [Broken(problem)])
    collector.workload.calls = len(trace.kinds)


class _Trace:
    """The calls in a trace, gathered event by event.

    An op comes before those that it calls, and only the outermost that we know is counted.
    """

    def __init__(self, source: str) -> None:
        self._source, self.shapeless, self._used_a_gpu = source, 0, False
        self.outcomes: dict[Outcome, int] = {}
        # For each call, the number of its outcome, and its time on the host.
        self.kinds, self._host_us = array("i"), array("f")
        # For each thread, the last call's number, name, start and end.
        self._latest: dict[object, tuple[int, str, float, float]] = {}
        # For each run of consecutive op ids, its first id, its last, and the call that it is in.
        self._first, self._last, self._owner = array("q"), array("q"), array("i")
        # For each GPU event, the id of the op that launched it, and its duration.
        self._launcher, self._gpu_us = array("q"), array("f")

    def take(self, event: Mapping[str, Any]) -> None:
        category, name = event.get("cat", "").lower(), event.get("name", "")
        self._used_a_gpu = self._used_a_gpu or name.startswith(_LAUNCHES)
        args = event.get("args") or {}
        number = args.get("External id", args.get("external id"))
        if category in _GPU_EVENTS and number is not None:
            number, time = int(number), float(event["dur"])
            self._launcher.append(number)
            self._gpu_us.append(time)
        elif category in _OPS and (call := self._call_of(event, name, args)) is not None:
            self._claim(call, -1 if number is None else int(number))

    def _call_of(self, event: Mapping[str, Any], name: str, args: Mapping[str, Any]) -> int | None:
        thread, start = (event.get("pid"), event.get("tid")), float(event.get("ts", 0))
        time = float(event.get("dur", 0))
        number, outer, first, last = self._latest.get(thread, (0, name, 0, 0))
        if name != outer and first <= start + time / 2 <= last and time <= last - first + 1:
            return number
        if name not in TRACED and name not in UNIMPLEMENTED:
            return None
        if COLUMNS[0] not in args:
            self.shapeless += 1
            return None
        outcome = read_call(name, *[repr(args.get(column, [])) for column in COLUMNS])
        limits.check_case_count(len(self.outcomes), self._source)
        self._latest[thread] = len(self.kinds), name, start, start + time
        self.kinds.append(self.outcomes.setdefault(outcome, len(self.outcomes)))
        self._host_us.append(time)
        return len(self.kinds) - 1

    def _claim(self, call: int, number: int) -> None:
        if self._owner and (self._owner[-1], self._last[-1]) == (call, number - 1):
            self._last[-1] = number
        else:
            self._first.append(number)
            self._last.append(number)
            self._owner.append(call)

    def _gpu_times(self) -> Any:
        """Return the GPU time of each call, summed in chunks to keep the temporaries small."""
        first, last, owner = map(np.asarray, (self._first, self._last, self._owner))
        order, times = np.argsort(first), np.zeros(len(self.kinds), np.float32)
        first, step = first[order], 2**16
        for at in range(0, len(self._launcher) if len(first) else 0, step):
            numbers = np.asarray(self._launcher[at : at + step])
            place = np.searchsorted(first, numbers, side="right") - 1
            ours = (place >= 0) & (numbers <= last[order[place]])
            durations = np.asarray(self._gpu_us[at : at + step])
            np.add.at(times, owner[order[place]][ours], durations[ours])
        return times

    def counted(self, gpu: str, collector: Collector) -> Iterator[Outcome]:
        kinds = np.asarray(self.kinds)
        on_host, on_gpu = np.asarray(self._host_us), self._gpu_times()
        timed = bool(self._launcher) or not self._used_a_gpu
        if not timed:
            collector.warn(None, "the GPU's kernels were not recorded, so there are no times")
        by_kind = np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1])
        for outcome, calls in zip(self.outcomes, by_kind):
            if isinstance(outcome, Found):
                launched = on_gpu[calls][on_gpu[calls] > 0]
                times, device = (launched, gpu) if len(launched) else (on_host[calls], "a CPU")
                parts = len(outcome.signatures)
                each = float(np.median(times)) / parts
                recorded = Recorded(each, device, parts > 1) if timed and each > 0 else None
                yield outcome._replace(repeats=len(calls), recorded=recorded)
            elif isinstance(outcome, Unimplemented):
                yield outcome._replace(repeats=len(calls))
            else:
                yield outcome
