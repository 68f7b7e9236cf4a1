"""A WORKLOAD argument to the cases or the jobs that it holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stridewise.cli.common import complain
from stridewise.errors import InvalidValueError
from stridewise.passes.archive import is_bundle, read_index
from stridewise.passes.compiler.presence import require_compiler
from stridewise.runtime_bench.workloads.reading import read_workload
from stridewise.runtime_bench.workloads.selection import Selection
from stridewise.runtime_bench.workloads.workload import Workload

if TYPE_CHECKING:
    from stridewise.passes.export.program import Program
    from stridewise.passes.signatures.signature import Signature
    from stridewise.passes.targets import Target
    from stridewise.runtime_bench.measure.jobs import Batch

_MODEL_FILE = re.compile(r"(.+\.py)(?::(\w*))?|(.+\.(?:pt2|mlir))", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A case that can be compiled."""

    program: "Signature | Program"
    count: int
    label: str | None


def bundle_among(words: Sequence[str]) -> Path | None:
    if not words or not is_bundle(Path(words[0])):
        return None
    _require_alone(words, "bundle")
    return Path(words[0])


def model_among(words: Sequence[str]) -> "Program | None":
    found = _MODEL_FILE.fullmatch(words[0]) if words else None
    if not found:
        return None
    _require_alone(words, "model")
    require_compiler()
    from stridewise.passes.export.model_files import read_model

    return read_model(Path(found[1] or found[3]), found[2])


def _require_alone(words: Sequence[str], kind: str) -> None:
    if len(words) > 1:
        what = "unknown flag" if words[1].startswith("-") else "unexpected"
        raise InvalidValueError(f"{what} {words[1]!r} after the {kind} {words[0]}")


def read_cases(words: Sequence[str]) -> Workload:
    """Reports the lines that could not be read, and raises if nothing else is left."""
    workload = read_workload(words)
    for message in (*workload.warnings, *workload.errors):
        complain(message)
    if not workload.cases:
        skipped = "".join(f"\nskipped {op.op}: {op.reason}" for op in workload.skipped[:10])
        raise InvalidValueError(f"{words[0]} holds no case that can be compiled{skipped}")
    return workload


def read_sources(words: Sequence[str]) -> tuple[list[Source], Workload]:
    """The cases of a workload or a bundle, and what else a workload held."""
    require_compiler()
    if bundle := bundle_among(words):
        from stridewise.runtime_bench.measure.bundled import stored_program

        return [
            Source(stored_program(bundle, number, entry), entry.count, entry.label)
            for number, entry in enumerate(read_index(bundle))
        ], Workload()
    if program := model_among(words):
        return [Source(program, 1, None)], Workload()
    workload = read_cases(words)
    return [Source(case.signature, case.count, case.label) for case in workload.cases], workload


def find_target(name: str | None, device: str | None = None) -> "Target":
    """With no name, what `device` runs, or else the CPU."""
    require_compiler()
    from stridewise.passes.compiler.targets import resolve_target
    from stridewise.runtime_bench.runtime.opening import default_target, present_gpu

    name = name or default_target(device)
    return resolve_target(name, present_gpu(name, device))


def _require_some(cases: Sequence[object]) -> None:
    if not cases:
        raise InvalidValueError("--filter matches no case; `stridewise cases` lists their names")


def read_input(
    words: Sequence[str], target_name: str | None, device: str | None, selection: Selection
) -> "Batch":
    from stridewise.runtime_bench.measure.bundled import bundle_batch
    from stridewise.runtime_bench.measure.jobs import Batch, Job

    bundle = bundle_among(words)
    if selection.changes_cases and (bundle or _MODEL_FILE.fullmatch(words[0])):
        raise InvalidValueError("--batch, --dtype and --layouts cannot change a bundle or a model")
    if bundle:
        batch = bundle_batch(bundle, target_name, device)
        stored = [job for job in batch.jobs if selection.matches(job.name, job.label)]
        _require_some(stored)
        return replace(
            batch, jobs=[stored[position] for position in selection.sampled(len(stored))]
        )
    program = model_among(words)
    workload = Workload() if program else read_cases(words)
    if not program:
        workload.cases = selection.apply(workload.cases)
        _require_some(workload.cases)
    target = find_target(target_name, device)

    from stridewise.passes.compiler.sources import compile_source
    from stridewise.passes.compiler.targets import compiler_flags

    jobs = [
        Job(
            case.signature,
            partial(compile_source, case.signature, target),
            case.count,
            case.label,
        )
        for case in workload.cases
    ]
    if program:
        build = partial(compile_source, program, target)
        jobs.append(Job(None, build, stored_name=program.name, model=program.model))
    return Batch(jobs, target, compiler_flags(target), workload.skipped, workload.errors)
