"""Defines one case of the check, and how a worker process compiles and runs it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from stridewise.core.targets import Target
from stridewise.errors import StridewiseError
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.frontend.examples import Example
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.check.peers import torch_peers
from stridewise.runtime_bench.measure.jobs import Job, Outcome, Settings, Subject
from stridewise.runtime_bench.measure.peers import INDUCTOR
from stridewise.runtime_bench.measure.running import run_job
from stridewise.runtime_bench.measure.training import training_step
from stridewise.runtime_bench.measure.verification import Verdict
from stridewise.runtime_bench.profiles.results import EAGER, CaseResult, describe_case
from stridewise.runtime_bench.runtime.kernel import Kernel

# A further test of a kernel that has passed an ordinary call.
Trial = Callable[[Kernel, Subject], Verdict]


@dataclass(frozen=True)
class CheckCase:
    """A signature or a model to verify and time.

    It is pickled for the workers, so a model is given as the function that builds it.
    """

    group: str
    name: str
    source: Signature | Callable[[], Example]
    peers: Sequence[str] = (EAGER,)
    tf32: bool = False
    trains: bool = False
    trial: Trial | None = None

    @property
    def described(self) -> CaseResult:
        """The case's result before it has run. A signature has the key that `run` would give it."""
        if isinstance(self.source, Signature) and self.name == self.source.name:
            return Job(self.source, None).case
        known = self.source.to_json() if isinstance(self.source, Signature) else None
        key = describe_case(self.name, None).key
        return replace(describe_case(self.name, known), key=key)

    def compile(self, target: Target, settings: Settings) -> float:
        """Compile into the cache, and return the seconds taken. A training step compiles later."""
        started = time.perf_counter()
        if not self.trains:
            self._job(target).built(self._settings(settings).options)
        return time.perf_counter() - started

    def run(self, target: Target, settings: Settings) -> Outcome:
        """Verify and time the case. If a peer has no time, the result's `reason` says why."""
        complaints: list[str] = []
        settings = replace(self._settings(settings), complain=complaints.append)
        job = self._job(target)
        case, code = run_job(job, settings, find_peers=torch_peers)
        if case.status == "ok" and self.trial:
            case = self._tried(case, job, settings)
        if case.standing == "unverified":
            case = replace(case, status="failed", reason="there is no float64 result to compare")
        if case.status == "ok" and complaints:
            case = replace(case, reason="; ".join(complaints))
        return replace(case, key=self.described.key, name=self.name), code

    def lacks_a_peer(self, result: CaseResult) -> bool:
        """Return whether a correct result, on a device with a clock, is missing any timing."""
        timed = sum(map(bool, result.timings.values()))
        return result.status == "ok" and not result.simulated and timed <= len(self.peers)

    def _tried(self, case: CaseResult, job: Job, settings: Settings) -> CaseResult:
        subject = job.signature or job.model
        assert self.trial and subject
        try:
            verdict = self.trial(Kernel(job.built(settings.options), settings.device), subject)
        except StridewiseError as error:
            return replace(case, status="failed", reason=str(error))
        if verdict.fault:
            return replace(case, status="wrong", reason=verdict.fault, error=verdict.error)
        return case

    def _settings(self, settings: Settings) -> Settings:
        options = replace(settings.options, tf32_convs=self.tf32, tf32_matmuls=self.tf32)
        return replace(settings, options=options, peers=tuple(self.peers))

    def _job(self, target: Target) -> Job:
        if isinstance(self.source, Signature):
            return Job(self.source, partial(compile_source, self.source, target))
        torch.manual_seed(0)
        example = replace(self.source(), name=self.name)
        if self.trains:
            step = partial(training_step, example, target, with_inductor=INDUCTOR in self.peers)
            return Job(None, None, stored_name=self.name, step=step)
        program = example.export()
        build = partial(compile_source, program, target)
        return Job(None, build, stored_name=self.name, model=program.model)
