"""The cases of a run, and what becomes of each."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from stridewise.errors import StridewiseError
from stridewise.passes.artifact import Artifact, Options
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.targets import Target
from stridewise.runtime_bench.measure import profiling
from stridewise.runtime_bench.measure.timing import Call, Effort
from stridewise.runtime_bench.profiles.results import EAGER, CaseCode, CaseResult
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.workloads.miopen_writer import driver_command
from stridewise.runtime_bench.workloads.workload import Skipped

STOCK = "stock"


@dataclass(frozen=True)
class Job:
    """`build` compiles the case, or reads it from a bundle."""

    signature: Signature
    build: Callable[[Options], Artifact]
    count: int = 1
    label: str | None = None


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
        profiling.require_room_to_verify(signature)
        started = time.perf_counter()
        kernel = Kernel(job.build(settings.options), settings.device)
        seconds = time.perf_counter() - started
        code = profiling.code_of(kernel.artifact.manifest)
        inputs = signature.sample_args()
        peers = {way: _peer(way, job, settings, inputs) for way in settings.peers}
        working = {way: call for way, call in peers.items() if call}
        case = profiling.measure(kernel, signature, inputs, settings.effort, working)
        case = replace(case, compile_seconds=seconds)
    except (StridewiseError, MemoryError, RuntimeError) as error:
        case = profiling.describe_case(signature.name, signature.to_json())
        case = replace(case, status="failed", reason=str(error) or type(error).__name__)
    name = f"{job.label}: {signature.name}" if job.label else signature.name
    return replace(case, name=name, count=job.count, command=driver_command(signature)), code


def _peer(way: str, job: Job, settings: Settings, inputs: Sequence[torch.Tensor]) -> Call | None:
    """None if this peer cannot compute the case, or gets it wrong: its time would mean nothing."""
    try:
        if way == EAGER:
            call = job.signature.baseline(*inputs)
            call()
            return call
        stock = Kernel(job.build(replace(settings.options, stock=True)), settings.device)
        wrong = profiling.check(stock, job.signature, inputs).fault
        return None if wrong else lambda: stock.run(inputs)
    except (StridewiseError, RuntimeError):
        return None
