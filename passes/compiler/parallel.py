"""Compiles many programs at once. Tracing and our passes are Python, so it takes processes."""

import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path

from stridewise.errors import CompileError, StridewiseError
from stridewise.machine import usable_workers
from stridewise.passes.artifact import Artifact, Options
from stridewise.passes.compiler.driver import build, compile_program
from stridewise.passes.export.exporter import export_signature
from stridewise.passes.export.program import Program
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.targets import Target
from stridewise.passes.transforms.base import Compilation


@dataclass(frozen=True)
class Task:
    source: Signature | Program
    target: Target
    options: Options = field(default_factory=Options)
    dump: Path | None = None


def compile_all(
    tasks: Sequence[Task], workers: int | None = None
) -> Iterator[Artifact | StridewiseError]:
    """The result of each task, in order. One that fails does not stop the others."""
    workers = min(workers or usable_workers(len(tasks)), len(tasks))
    if workers <= 1:
        yield from map(_compile, tasks)
        return
    # A forked child would inherit IREE's and OpenMP's locks without their threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _end_with_parent)
    try:
        yield from pool.map(_compile, tasks)
    except BrokenProcessPool:
        raise CompileError("a compiling process died, perhaps for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    """A worker whose parent is killed would otherwise wait for work for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _compile(task: Task) -> Artifact | StridewiseError:
    try:
        source = task.source
        program = export_signature(source) if isinstance(source, Signature) else source
        if task.dump:
            return build(program, Compilation(task.target, task.options), task.dump)
        return compile_program(program, task.target, task.options)
    except StridewiseError as error:
        return error
