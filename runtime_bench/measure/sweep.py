"""Runs every job of a workload, and records each as it ends."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from stridewise.files import sole_writer
from stridewise.runtime_bench.devices.registry import device_for
from stridewise.runtime_bench.measure.environment import describe_environment
from stridewise.runtime_bench.measure.jobs import Batch, Job, Outcome, Settings
from stridewise.runtime_bench.measure.resuming import open_profile
from stridewise.runtime_bench.profiles.ceilings import EXTRA, Ceilings
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import CaseResult, Environment, describe_case
from stridewise.runtime_bench.profiles.totals import Totals

_MOST_LISTED = 1000

Announce = Callable[[str], None]
Runner = Callable[[Sequence[Job], Settings, Announce], Iterator[Outcome]]


@dataclass(frozen=True)
class Sweep:
    """One run of all the jobs of a workload, on one device or a cluster."""

    batch: Batch
    settings: Settings
    # The name of what the jobs run on.
    device: str
    # The ceilings by device name. A cluster's arrive as its cases do.
    ceilings: Mapping[str, Ceilings] = field(default_factory=dict)

    def run(
        self,
        runner: Runner,
        progress: Callable[[int], AbstractContextManager[Announce]],
        output: Path | None,
        overwrite: bool = False,
    ) -> tuple[Profile, Totals]:
        """Run the jobs that `output` does not hold yet, and return a profile and the totals.

        The profile holds the cases to list. For a long run that is saved, those are only the ones
        that did not pass.
        """
        environment, skipped = self._environment(), self._skipped()
        jobs = {job.case.key: job for job in self.batch.jobs}
        keys = [*jobs, *(case.key for case in skipped)]
        listed: dict[str, CaseResult] = {}
        totals, unrun, stored = Totals(), {case.key: case for case in skipped}, 0

        def note(case: CaseResult) -> None:
            totals.add(case)
            jobs.pop(case.key, None)
            unrun.pop(case.key, None)
            if not output or len(keys) <= _MOST_LISTED or case.status != "ok":
                listed[case.key] = case

        with ExitStack() as stack:
            writer = None
            if output:
                stack.enter_context(sole_writer(output))
                tell = self.settings.complain
                opened = open_profile(output, environment, self._id(keys), {*keys}, overwrite, tell)
                writer = stack.enter_context(opened)
                for case in ProfileReader(output).cases():
                    note(case)
            announce = stack.enter_context(progress(len(jobs)))
            outcomes = runner([*jobs.values()], self.settings, announce)
            for case, code in itertools.chain(outcomes, [(c, None) for c in unrun.values()]):
                note(case)
                if writer:
                    if stored < len(self.ceilings):
                        stored = len(self.ceilings)
                        writer.set_extra(EXTRA, self.ceilings)
                    writer.add(case, code)
        return Profile(environment, [listed[key] for key in keys if key in listed]), totals

    def _environment(self) -> Environment:
        batch, settings = self.batch, self.settings
        # Whoever runs a case again means their own processor, unless this run named another.
        device = device_for(batch.target, settings.device)
        own = device.threads() and batch.target.device_name
        options = ["--target", batch.target.backend if own else batch.target.name, *settings.flags]
        notes = []
        if (brief := settings.brief_effort) and not device.simulated:
            notes.append(f"for a reorder, {brief.rounds} rounds and {brief.seconds:.2g} s")
        if settings.splat is not None and not device.simulated:
            notes.append(
                f"verified on random inputs, timed on inputs that are all {settings.splat:g}"
            )
        described = describe_environment(
            device, self.device, batch.target.name, batch.flags, settings.effort, options
        )
        return replace(described, timing_method="; ".join([described.timing_method, *notes]))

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
        """Return a digest that identifies this sweep, so that only the same one is resumed."""
        settings = self.settings
        sweep = sorted(keys), self.batch.target.name, settings.flags, settings.peers, settings.splat
        return hashlib.sha256(json.dumps(sweep).encode()).hexdigest()
