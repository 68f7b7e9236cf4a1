"""Profiles a step: any code that runs torch.compile's graphs, forward and backward."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

import torch

from stridewise.core.artifact import Stage
from stridewise.errors import InvalidValueError
from stridewise.progress import doing
from stridewise.runtime_bench.devices.clock import Call
from stridewise.runtime_bench.measure import profiling
from stridewise.runtime_bench.measure.expectation import verdict_on_part, with_own_updates
from stridewise.runtime_bench.measure.peers import (
    INDUCTOR,
    YARDSTICK,
    column_for,
    why_not_timed,
    yardstick_for,
)
from stridewise.runtime_bench.measure.recording import record
from stridewise.runtime_bench.measure.step_clock import PartCall, StepClock, untimed_rows
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.profiles import results
from stridewise.runtime_bench.profiles.ceilings import Ceilings
from stridewise.runtime_bench.profiles.memory import lifetimes_in
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult
from stridewise.runtime_bench.runtime.parts import Compiled, LeftToTorch, Part, listening


class ProfiledStep:
    """A step that is ready to verify and time, with a record of the parts that it calls.

    Constructing it runs `function` twice. The first call compiles, and an optimizer makes its state
    then. The second call is the one recorded.
    """

    def __init__(self, name: str, function: Call, under_inductor: Call | None = None) -> None:
        self.name, self._function, self._calls = name, function, list[PartCall]()
        self._under_inductor = under_inductor
        doing(f"Tracing and compiling {name}")
        function()
        with listening(self._note):
            function()
        self.segments = [(part, args) for part, args in self._calls if isinstance(part, Compiled)]
        if not self.segments:
            raise InvalidValueError(
                f"{name} runs nothing from torch.compile(backend='stridewise'): profile takes such "
                "a function, or what compile or load returns"
            )
        self.kernel = self.segments[0][0].kernel
        self._on_gpu = any(tensor.is_cuda for _, args in self.segments for tensor in args)

    def _note(self, part: Part, args: Sequence[Any]) -> nullcontext[None]:
        kept = []
        if isinstance(part, Compiled):
            kept = with_own_updates(part.kernel, [tensor.detach() for tensor in args])
        self._calls.append(PartCall(part, kept))
        return nullcontext()

    def code(self) -> CaseCode:
        """Return the IR stages and the listings of all the step's compiled graphs."""
        kernels = dict.fromkeys(part.kernel for part, _ in self.segments)
        manifests = [kernel.artifact.manifest for kernel in kernels]
        stages = (Stage(f"{m.name}: {each.name}", each.ir) for m in manifests for each in m.stages)
        listings = {name: listing for m in manifests for name, listing in m.listings.items()}
        return CaseCode(tuple(stages), listings)

    def measure(
        self,
        effort: Effort,
        ceilings: Ceilings | None,
        eager: bool = True,
        complain: Callable[[str], None] = warnings.warn,
    ) -> CaseResult:
        """Verify each compiled part, and if all are right, time the step beside its peers."""
        doing(f"Verifying {self.name}")
        with torch.no_grad():
            verdicts = [verdict_on_part(*segment) for segment in self.segments]
        errors = [verdict.error for verdict in verdicts if verdict.error is not None]
        manifests = [part.sized.artifact.manifest for part, _ in self.segments]
        left = [part for part, _ in self._calls if isinstance(part, LeftToTorch)]
        case = replace(
            results.describe_case(self.name, None),
            op=results.STEP,
            error=max(errors) if len(errors) == len(verdicts) else None,
            flops=sum(each.flops or 0 for m in manifests for each in m.dispatches) or None,
            kernels=tuple(row for call in self._calls for row in untimed_rows(call)),
            simulated=self.kernel.device.simulated,
            lifetimes=lifetimes_in(manifests),
            tf32=any(map(profiling.has_tf32_gemms, manifests)),
            glossary=reduce(or_, [*(m.glossary for m in manifests), *(op.glossary for op in left)]),
        )
        if wrong := next((verdict for verdict in verdicts if verdict.fault), None):
            return replace(case, status="wrong", reason=wrong.fault, error=wrong.error)
        if case.simulated:
            return case
        return self._timed(case, effort, ceilings, self._peers(eager, complain))

    def _peers(self, eager: bool, complain: Callable[[str], None]) -> dict[str, Call]:
        device, peers = self.kernel.clock, dict[str, Call]()
        elsewhere = None if device.runs_torch else torch.device("cpu")
        if eager:
            peers[column_for(results.EAGER, elsewhere)] = self._call_eagerly
            peers |= yardstick_for(self.kernel.device)
        if self._under_inductor:
            try:
                (call := partial(self._call, self._under_inductor))()
                peers[column_for(INDUCTOR, elsewhere)] = call
            except Exception as error:  # Other compilers fail with any kind of error.
                complain(why_not_timed(INDUCTOR, error))
        return peers

    def _timed(
        self, case: CaseResult, effort: Effort, ceilings: Ceilings | None, peers: dict[str, Call]
    ) -> CaseResult:
        doing(f"Timing {self.name}")
        device, clock = self.kernel.clock, StepClock(self._call, self._calls, self._on_gpu)
        calls: dict[str, Call] = {results.DIRECT: clock, **peers}
        with clock.watching(effort.most_calls):
            timings = time_in_rounds(calls, effort, device.needs_pause(True))
        kernels = tuple(clock.rows(timings[results.DIRECT], ceilings))
        if self._on_gpu:
            timings = time_in_rounds(calls | {results.DIRECT: self._call}, effort, pause=False)
        yardstick = timings.pop(YARDSTICK, None)
        clocks = dict.fromkeys(part.kernel.clock for part, _ in self.segments)
        case = replace(case, timings=timings, yardstick=yardstick, kernels=kernels)
        return replace(case, recording=record(self._call, clocks, case))

    def _call(self, function: Call | None = None) -> None:
        (function or self._function)()
        if self._on_gpu:
            torch.cuda.synchronize()

    def _call_eagerly(self) -> None:
        with torch.compiler.set_stance("force_eager"):
            self._call()


def profile_step(name: str, function: Call) -> Profile:
    """Verify and time `function` as one step, and return its profile."""
    step, effort = ProfiledStep(name, function), Effort()
    ceilings = profiling.ceilings_of(step.kernel)
    case = step.measure(effort, ceilings)
    return profiling.profile_of(case, step.code(), step.kernel, effort, ceilings)
