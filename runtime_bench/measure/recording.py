"""Records when each launch of a call starts and ends."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from stridewise.runtime_bench.devices.clock import Call, Clock, Stamp
from stridewise.runtime_bench.devices.session import by_dispatch
from stridewise.runtime_bench.profiles.results import CaseResult, Recording, Span
from stridewise.runtime_bench.runtime.parts import LeftToTorch, Part, listening

_CALLS = 4


def record(call: Call, clocks: Iterable[Clock[Any]], case: CaseResult) -> Recording | None:
    """Return the most typical of a few calls, or None if these clocks cannot stamp launches."""
    in_torch = list[Stamp]()

    @contextmanager
    def around(part: Part, _: Sequence[Any]) -> Iterator[None]:
        start = _now()
        yield
        if isinstance(part, LeftToTorch):
            in_torch.append(Stamp(part.dispatch.name, start, _now() - start))

    if not (clocks := [each for each in clocks if type(each).recording is not Clock.recording]):
        return None
    with ExitStack() as stack:
        stamped = [stack.enter_context(clock.recording()) for clock in clocks]
        stack.enter_context(listening(around))
        # The first call wakes the threads, and does not count.
        marks = [(call(), _now())[1] for _ in range(_CALLS + 1)]
    usual = case.median_us or 0
    start, end = min(itertools.pairwise(marks), key=lambda each: abs(each[1] - each[0] - usual))
    stamps = [s for each in (*stamped, in_torch) for s in each if start <= s.start_us < end]
    stamps.sort(key=lambda each: each.start_us)
    found = by_dispatch([row.dispatch.name for row in case.kernels], [(s.name, s) for s in stamps])
    spans = [Span(at, s.start_us - start, s.length_us) for at, own in enumerate(found) for s in own]
    return Recording(end - start, tuple(sorted(spans, key=lambda s: s.start_us))) if spans else None


def _now() -> float:
    return time.monotonic() * 1e6
