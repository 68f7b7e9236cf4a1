"""The cases of a run, and what becomes of each."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from stridewise.errors import StridewiseError
from stridewise.passes.artifact import Artifact, Options
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import random_tensors
from stridewise.passes.targets import Target
from stridewise.runtime_bench.measure import profiling
from stridewise.runtime_bench.measure.peers import eager_peer
from stridewise.runtime_bench.measure.timing import Call, Effort
from stridewise.runtime_bench.profiles.results import EAGER, CaseCode, CaseResult
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.workloads.miopen_writer import driver_command
from stridewise.runtime_bench.workloads.workload import Skipped

STOCK = "stock"


@dataclass(frozen=True)
class Job:
    """`build` compiles the case, or reads it from a bundle. A model has no signature."""

    signature: Signature | None
    build: Callable[[Options], Artifact]
    count: int = 1
    label: str | None = None
    # Where it differs from the signature's.
    stored_name: str | None = None

    @property
    def name(self) -> str:
        return self.stored_name or (self.signature.name if self.signature else "model")


@dataclass(frozen=True)
class Batch:
    """The jobs of one workload, and what else it held."""

    jobs: Sequence[Job]
    target: Target
    flags: Sequence[str]
    skipped: Sequence[Skipped] = ()
    errors: Sequence[str] = ()


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    options: Options = Options()  # noqa: RUF009
    effort: Effort = Effort()  # noqa: RUF009
    # The ways of calling that are timed beside ours.
    peers: tuple[str, ...] = (EAGER,)


def run_job(job: Job, settings: Settings) -> tuple[CaseResult, CaseCode | None]:
    """A case that fails is a result like any other."""
    signature, code = job.signature, None
    try:
        if signature:
            profiling.require_room_to_verify(signature)
        started = time.perf_counter()
        kernel = Kernel(job.build(settings.options), settings.device)
        seconds = time.perf_counter() - started
        manifest = kernel.artifact.manifest
        code = profiling.code_of(manifest)
        inputs = kernel.placed(
            signature.sample_args() if signature else random_tensors(manifest.interface.inputs, 0)
        )
        peers = _peers(job, kernel, settings, inputs)
        case = profiling.measure(kernel, signature, inputs, settings.effort, peers)
        case = replace(case, compile_seconds=seconds)
    except (StridewiseError, MemoryError, RuntimeError) as error:
        case = profiling.describe_case(job.name, signature.to_json() if signature else None)
        case = replace(case, status="failed", reason=str(error) or type(error).__name__)
    name = f"{job.label}: {job.name}" if job.label else job.name
    command = driver_command(signature) if signature else None
    return replace(case, name=name, count=job.count, command=command), code


def _peers(
    job: Job, kernel: Kernel, settings: Settings, inputs: Sequence[torch.Tensor]
) -> dict[str, Call]:
    """A peer that cannot compute the case, or gets it wrong, is left out."""
    peers: dict[str, Call] = {}
    if job.signature and EAGER in settings.peers:
        with suppress(StridewiseError, RuntimeError):
            peers |= eager_peer(kernel.session, job.signature, inputs)
    if job.signature and STOCK in settings.peers:
        with suppress(StridewiseError, RuntimeError):
            stock = Kernel(job.build(replace(settings.options, stock=True)), settings.device)
            if not profiling.check(stock, job.signature, inputs).fault:
                peers[STOCK] = profiling.timed_call(stock, inputs)
    return peers
