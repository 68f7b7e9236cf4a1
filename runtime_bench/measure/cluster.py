"""Runs a sweep's jobs on the workers of a Dask cluster."""

import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from stridewise.core.artifact import Artifact, Options
from stridewise.errors import DeviceError, UnsupportedError
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.devices.registry import default_target, device_name, find_target
from stridewise.runtime_bench.measure.dask_workers import (
    compiling_together,
    map_on_cluster,
    own_worker,
    timing_alone,
)
from stridewise.runtime_bench.measure.jobs import Job, Outcome, Settings, failure
from stridewise.runtime_bench.measure.known_ceilings import known_ceilings
from stridewise.runtime_bench.measure.local import build, run_in
from stridewise.runtime_bench.profiles.ceilings import Ceilings
from stridewise.runtime_bench.runtime.precision import on_target
from stridewise.workers import WorkerLostError


def run_on_cluster(
    address: str,
    target: str | None,
    devices: dict[str, Ceilings],
    jobs: Sequence[Job],
    settings: Settings,
    announce: Callable[[str], None],
) -> Iterator[Outcome]:
    """Run the jobs on the Dask cluster at `address`, and yield each outcome as it arrives.

    Each worker resolves `target` for its own machine, and its ceilings are added to `devices`.
    """
    name = target or default_target(settings.device)

    def remote(job: Job) -> Job:
        if not job.signature:
            raise UnsupportedError("a cluster runs signatures, and not whole models")
        return replace(job, build=partial(_compile, job.signature, name, settings.device))

    run = partial(_run, settings, name)
    for job, result in map_on_cluster(address, run, map(remote, jobs), settings.complain):
        announce(job.name)
        if isinstance(result, WorkerLostError):
            yield failure(job, settings, str(result), reproduce=True), None
            continue
        (case, code), ceilings = result
        if ceilings and case.device:
            devices[case.device] = ceilings
        yield case, code


def _run(settings: Settings, target: str, job: Job) -> tuple[Outcome, Ceilings | None]:
    worker, built = own_worker(settings.timeout), None
    if not job.shares_binary:
        with compiling_together():
            built = worker.attempt(build, settings, job)
    with timing_alone():
        try:
            device, ceilings = worker.call(_describe, target, settings)
        except WorkerLostError as error:
            raise DeviceError(f"{socket.gethostname()} cannot run {target}: {error}") from None
        case, code = run_in(worker, job, replace(settings, ceilings=ceilings), built)
    return (replace(case, device=f"{device} on {socket.gethostname()}"), code), ceilings


def _describe(name: str, settings: Settings) -> tuple[str, Ceilings | None]:
    target, device = find_target(name, settings.device), settings.device
    return device_name(target, device), known_ceilings(target, device, settings.complain)


def _compile(signature: Signature, target: str, device: str | None, options: Options) -> Artifact:
    from stridewise.passes.compiler.sources import compile_source

    resolved = find_target(target, device)
    return compile_source(signature, resolved, on_target(options, resolved))
