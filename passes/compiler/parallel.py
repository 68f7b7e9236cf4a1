"""Compiles many programs at once. Tracing and our passes are Python, so it takes processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stridewise.core.artifact import Artifact, Options
from stridewise.core.targets import Target
from stridewise.errors import StridewiseError
from stridewise.machine import usable_workers
from stridewise.passes.compiler.sources import compile_source
from stridewise.passes.frontend.program import Program
from stridewise.passes.signatures.signature import Signature
from stridewise.workers import Pool


@dataclass(frozen=True)
class CompileTask:
    """The arguments of one `compile_source` call, which can be sent to a worker process."""

    source: Signature | Program
    target: Target
    options: Options = field(default_factory=Options)
    dump: Path | None = None


def compile_all(
    tasks: Sequence[CompileTask], workers: int | None = None
) -> Iterator[Artifact | StridewiseError]:
    """Yield each task's artifact or error, in order. One that fails does not stop the others."""
    workers = min(workers or usable_workers(len(tasks)), len(tasks))
    if workers <= 1:
        yield from map(_compile, tasks)
        return
    with Pool(workers) as pool:
        yield from pool.map(_compile, tasks)


def _compile(task: CompileTask) -> Artifact | StridewiseError:
    try:
        return compile_source(task.source, task.target, task.options, task.dump)
    except StridewiseError as error:
        return error
