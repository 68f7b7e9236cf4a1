"""Runs every job of a workload, and records each as it ends."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from stridewise.runtime_bench.measure.environment import describe_environment
from stridewise.runtime_bench.measure.jobs import Batch, Settings, run_job
from stridewise.runtime_bench.measure.profiling import describe_case
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult
from stridewise.runtime_bench.profiles.store import ProfileWriter
from stridewise.runtime_bench.runtime.opening import device_name


def sweep(
    batch: Batch, settings: Settings, output: Path | None, announce: Callable[[str], None]
) -> Profile:
    """`announce` hears each case's name as it starts. Only the file keeps the IR and assembly."""
    device = device_name(batch.target, settings.device)
    options = [
        "--target",
        batch.target.name,
        *(["--device", settings.device] if settings.device else []),
    ]
    options += [] if settings.options.winograd else ["--no-winograd"]
    environment = describe_environment(
        device, batch.target.name, batch.flags, settings.effort, options
    )
    cases: list[CaseResult] = []
    with ExitStack() as stack:
        writer = output and stack.enter_context(ProfileWriter.create(output, environment))

        def record(case: CaseResult, code: CaseCode | None) -> None:
            cases.append(case)
            if writer:
                writer.add(case, code)

        for job in batch.jobs:
            announce(job.name)
            record(*run_job(job, settings))
        for op in batch.skipped:
            case = describe_case(f"{op.op} at {op.origin}", None)
            record(
                replace(case, op=op.op, status="skipped", reason=op.reason, count=op.count), None
            )
    return Profile(environment, cases, {})
