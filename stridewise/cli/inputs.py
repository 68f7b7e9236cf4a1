"""Turns the words of a WORKLOAD argument into cases to compile, or jobs to run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stridewise.cli.common import complain
from stridewise.core.artifact import Options
from stridewise.core.targets import Target
from stridewise.errors import InvalidValueError
from stridewise.formats.bundle import is_bundle, read_index
from stridewise.passes.compiler.presence import require_compiler
from stridewise.runtime_bench.profiles.results import Recorded
from stridewise.runtime_bench.workloads.reading import read_workload
from stridewise.runtime_bench.workloads.selection import Selection
from stridewise.runtime_bench.workloads.workload import Workload

if TYPE_CHECKING:
    from stridewise.cli.models import Variant
    from stridewise.passes.frontend.program import Program
    from stridewise.passes.signatures.signature import Signature
    from stridewise.runtime_bench.measure.jobs import Batch

_MODEL_FILE = re.compile(r"(.+\.py)(?::(\w*))?|(.+\.(?:pt2|mlir|onnx))", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A case that can be compiled."""

    program: "Signature | Program"
    count: int
    label: str | None
    # What the bundle that it comes from was compiled with.
    earlier: Options = field(default_factory=Options)
    recorded: Recorded | None = None
    command: tuple[str, ...] | None = None

    def options_for(self, target: Target, asked: Options) -> Options:
        """Return the options to compile with, keeping TF32 if the case's bundle allowed it."""
        from stridewise.runtime_bench.runtime.precision import keeping_tf32, on_target

        return on_target(keeping_tf32(asked, self.earlier), target)


def bundle_among(words: Sequence[str]) -> Path | None:
    """Return the bundle that the words name, or None if they name something else."""
    if not words or not is_bundle(Path(words[0])):
        return None
    _require_alone(words, "bundle")
    return Path(words[0])


def names_model(words: Sequence[str]) -> bool:
    """Return whether the first word names a model: a .py, .pt2, .mlir or .onnx file."""
    return bool(words and _MODEL_FILE.fullmatch(words[0]))


def models_among(words: Sequence[str], selection: Selection) -> "Sequence[Variant]":
    """Return the selected variants of the model that the words name, or none if they name none."""
    if not (found := _MODEL_FILE.fullmatch(words[0]) if words else None):
        return ()
    _require_alone(words, "model")
    require_compiler()
    from stridewise.cli.models import read_variants

    return read_variants(words[0], Path(found[1] or found[3]), found[2], selection)


def models_to_train(words: Sequence[str], selection: Selection) -> "list[Variant]":
    """Return the selected variants of a model as training steps. Raise if there is no model."""
    if not (found := models_among(words, selection)):
        raise InvalidValueError("--train needs a model, such as file.py:factory")
    return [variant.for_training() for variant in found]


def _require_alone(words: Sequence[str], kind: str) -> None:
    if len(words) > 1:
        what = "unknown flag" if words[1].startswith("-") else "unexpected"
        raise InvalidValueError(f"{what} {words[1]!r} after the {kind} {words[0]}")


def read_cases(words: Sequence[str], deconv: bool | None) -> Workload:
    """Read a workload and report its unreadable lines. Raise if it has no usable case."""
    workload = read_workload(words, deconv)
    for message in (*workload.warnings, *workload.errors):
        complain(message)
    if not workload.cases:
        skipped = "".join(f"\nskipped {op.op}: {op.reason}" for op in workload.skipped[:10])
        raise InvalidValueError(f"{words[0]} holds no case that can be compiled{skipped}")
    return workload


def read_sources(words: Sequence[str], selection: Selection) -> tuple[list[Source], Workload]:
    """Return the selected cases of a workload, a model or a bundle.

    The second result holds a workload's skipped ops and errors. It is empty for the other two.
    """
    require_compiler()
    if bundle := bundle_among(words):
        from stridewise.runtime_bench.measure.bundled import stored_options, stored_program

        entries = list(enumerate(read_index(bundle)))
        sources = []
        for number, entry in selection.among(entries, lambda e: (e[1].name, e[1].label)):
            program, options = stored_program(bundle, number, entry), stored_options(bundle, number)
            sources.append(Source(program, entry.count, entry.label, options))
        return sources, Workload()
    if models := models_among(words, selection):
        return [Source(each.export(), 1, None, command=each.command) for each in models], Workload()
    workload = read_cases(words, selection.deconv)
    cases = selection.apply(workload.cases)
    return [Source(c.signature, c.count, c.label, recorded=c.recorded) for c in cases], workload


def read_input(
    words: Sequence[str],
    target_name: str | None,
    device: str | None,
    selection: Selection,
    train: bool,
) -> "Batch":
    """Return the batch of jobs that `stridewise run` measures for a WORKLOAD argument."""
    from stridewise.passes.signatures.signature import Signature
    from stridewise.runtime_bench.devices.registry import find_target
    from stridewise.runtime_bench.measure.bundled import bundle_batch
    from stridewise.runtime_bench.measure.jobs import Batch, Job

    if train:
        return _training_batch(models_to_train(words, selection), find_target(target_name, device))
    if bundle := bundle_among(words):
        batch = bundle_batch(bundle, target_name, device)
        return replace(batch, jobs=selection.among(batch.jobs, lambda job: (job.name, job.label)))
    sources, workload = read_sources(words, selection)
    target = find_target(target_name, device)

    from stridewise.passes.compiler.sources import compile_source
    from stridewise.passes.targets.registry import backend_for

    def job_for(source: Source) -> Job:
        program, build = source.program, partial(compile_source, source.program, target)
        if isinstance(program, Signature):
            return Job(program, build, source.count, source.label, recorded=source.recorded)
        return Job(
            None, build, stored_name=program.name, model=program.model, command=source.command
        )

    jobs = list(map(job_for, sources))
    return Batch(jobs, target, backend_for(target).flags(), workload.skipped, workload.errors)


def _training_batch(models: "Sequence[Variant]", target: Target) -> "Batch":
    from stridewise.passes.frontend.examples import Example
    from stridewise.passes.targets.registry import backend_for
    from stridewise.runtime_bench.measure.jobs import Batch, Job
    from stridewise.runtime_bench.measure.training import training_step

    jobs = []
    for example, command in models:
        if isinstance(example, Example):
            step = partial(training_step, example, target)
            jobs.append(Job(None, None, stored_name=example.name, command=command, step=step))
    return Batch(jobs, target, backend_for(target).flags())
