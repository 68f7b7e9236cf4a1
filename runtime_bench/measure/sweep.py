"""Runs every job of a workload, and records each as it ends."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from stridewise.runtime_bench.measure.environment import describe_environment
from stridewise.runtime_bench.measure.jobs import Batch, Job, Outcome, Settings
from stridewise.runtime_bench.measure.profiling import describe_case
from stridewise.runtime_bench.measure.resuming import open_profile
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import CaseResult, Environment

Announce = Callable[[str], None]
Runner = Callable[[Sequence[Job], Settings, Announce], Iterator[Outcome]]


@dataclass(frozen=True)
class Sweep:
    batch: Batch
    settings: Settings
    # The name of what the jobs run on.
    device: str

    def run(
        self,
        runner: Runner,
        progress: Callable[[int], AbstractContextManager[Announce]],
        output: Path | None,
        overwrite: bool = False,
    ) -> Profile:
        """Only the file keeps the IR and assembly."""
        environment, skipped = self._environment(), self._skipped()
        jobs = {job.case.key: job for job in self.batch.jobs}
        keys = [*jobs, *(case.key for case in skipped)]
        cases: dict[str, CaseResult] = {}
        with ExitStack() as stack:
            writer = None
            if output:
                tell = self.settings.complain
                opened = open_profile(output, environment, self._id(keys), {*keys}, overwrite, tell)
                writer = stack.enter_context(opened)
                cases = {case.key: case for case in ProfileReader(output).cases()}
            remaining = [job for key, job in jobs.items() if key not in cases]
            announce = stack.enter_context(progress(len(remaining)))
            for outcomes in (
                runner(remaining, self.settings, announce),
                ((c, None) for c in skipped),
            ):
                for case, code in outcomes:
                    cases[case.key] = case
                    if writer:
                        writer.add(case, code)
        return Profile(environment, [cases[key] for key in keys], {})

    def _environment(self) -> Environment:
        batch, settings = self.batch, self.settings
        options = ["--target", batch.target.name, *settings.flags]
        method = str(settings.effort)
        if settings.splat is not None:
            method += (
                f"; verified on random inputs, timed on inputs that are all {settings.splat:g}"
            )
        described = describe_environment(
            self.device, batch.target.name, batch.flags, settings.effort, options
        )
        return replace(described, timing_method=method)

    def _skipped(self) -> list[CaseResult]:
        return [
            replace(
                describe_case(f"{op.op} at {op.origin}", None),
                op=op.op,
                status="skipped",
                reason=op.reason,
                count=op.count,
            )
            for op in self.batch.skipped
        ]

    def _id(self, keys: Sequence[str]) -> str:
        settings = self.settings
        sweep = (
            sorted(keys),
            self.batch.target.name,
            settings.flags,
            settings.peers,
            settings.splat,
        )
        return hashlib.sha256(json.dumps(sweep).encode()).hexdigest()
