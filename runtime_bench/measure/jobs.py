"""The jobs of a run, the settings that they share, and the result of one that fails."""

import re
import shlex
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from stridewise.core.artifact import Artifact, Options
from stridewise.core.targets import Target
from stridewise.passes.frontend.model import Model
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.measure.steps import ProfiledStep
from stridewise.runtime_bench.measure.timing import Effort
from stridewise.runtime_bench.profiles import results
from stridewise.runtime_bench.profiles.ceilings import Ceilings
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult, Recorded
from stridewise.runtime_bench.runtime.precision import allows_tf32
from stridewise.runtime_bench.workloads.miopen_writer import driver_command
from stridewise.runtime_bench.workloads.workload import Skipped

Subject = Signature | Model
Outcome = tuple[CaseResult, CaseCode | None]


@dataclass(frozen=True)
class Job:
    """One case to compile, verify and time.

    `build` compiles the case, or reads it from a bundle. A model has no signature. A training step
    is compiled as it runs, and has a `step` instead of a `build`.
    """

    signature: Signature | None
    build: Callable[[Options], Artifact] | None
    count: int = 1
    label: str | None = None
    # The case's name, where it differs from the signature's.
    stored_name: str | None = None
    model: Model | None = None
    recorded: Recorded | None = None
    # For a model, the arguments of `stridewise run` that reproduce it.
    command: tuple[str, ...] | None = None
    step: Callable[[str | None, Options], AbstractContextManager[ProfiledStep]] | None = None

    @property
    def name(self) -> str:
        """The case's name, without its label."""
        return self.stored_name or (self.signature.name if self.signature else "model")

    def built(self, options: Options) -> Artifact:
        """Compile or load the case's artifact."""
        assert self.build
        return self.build(options)

    @property
    def shares_binary(self) -> bool:
        """Whether one binary serves this case at every shape, so it needs no compile of its own."""
        return bool(self.signature and self.signature.shares_binary)

    @property
    def case(self) -> CaseResult:
        """The case's result, with only what is known before it runs."""
        signature = self.signature
        return replace(
            results.describe_case(self.name, signature.to_json() if signature else None),
            name=f"{self.label}: {self.name}" if self.label else self.name,
            count=self.count,
            recorded=self.recorded,
            command=driver_command(signature) if signature else self.command,
        )


@dataclass(frozen=True)
class Batch:
    """The jobs of one workload, with its target, its skipped ops and the errors from reading it."""

    jobs: Sequence[Job]
    target: Target
    flags: Sequence[str]
    skipped: Sequence[Skipped] = ()
    errors: Sequence[str] = ()


@dataclass(frozen=True)
class Settings:
    """How every job of a run is compiled and timed."""

    device: str | None = None
    options: Options = Options()  # noqa: RUF009
    effort: Effort = Effort()  # noqa: RUF009
    # For cases that share a binary, of which there may be tens of thousands.
    brief_effort: Effort | None = None
    # The ways of calling that are timed beside ours.
    peers: tuple[str, ...] = (results.EAGER,)
    # Called with warnings, such as why a peer is not timed.
    complain: Callable[[str], None] = warnings.warn
    # What to fill the inputs with for timing, once random ones have been verified.
    splat: float | None = None
    # Seconds for compiling a case, and again for running it.
    timeout: float = 1800
    ceilings: Ceilings | None = None

    @property
    def flags(self) -> list[str]:
        """The flags of `stridewise run` that change how a case runs, except for its target."""
        options, flags = self.options, ["--device", self.device] if self.device else []
        flags += ["--no-winograd"] * (not options.winograd) + ["--tf32"] * allows_tf32(options)
        flags += [word for path in options.plugins for word in ("--plugin", path)]
        return flags if options.passes is None else [*flags, "--passes", ",".join(options.passes)]


def failure(job: Job, settings: Settings, reason: str, reproduce: bool = False) -> CaseResult:
    """Return a failed result for `job`. With `reproduce`, its reason has a command to rerun it."""
    case = job.case
    if reproduce:
        words = case.command or ("WORKLOAD", "--filter", re.escape(job.name))
        command = shlex.join(["stridewise", "run", *words, *settings.flags])
        reason += f". To reproduce, with this run's --target: {command}"
    return replace(case, status="failed", reason=reason)
