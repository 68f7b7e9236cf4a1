"""Finds what there is to tune in a workload, and builds its candidates for a bundle."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from stridewise.core.artifact import Artifact, Options
from stridewise.core.targets import Target
from stridewise.errors import StridewiseError
from stridewise.machine import usable_workers
from stridewise.passes.frontend.exporter import export_signature
from stridewise.passes.frontend.program import Program
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.passes.signatures.matmul import MatmulSignature
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.targets.registry import backend_for
from stridewise.runtime_bench.tuning.candidates import (
    compile_candidate,
    mixed_schedules,
    problems_in,
)
from stridewise.runtime_bench.tuning.operands import frozen_position
from stridewise.runtime_bench.tuning.tasks import BundledTask, Task
from stridewise.workers import Pool


def tasks_in(
    source: Signature | Program, count: int, target: Target, options: Options
) -> list[Task]:
    """Return a task for each tunable problem in a source that a workload runs `count` times.

    Of the signatures, only convolutions and matmuls have schedules.
    """
    if isinstance(source, Signature) and not isinstance(source, ConvSignature | MatmulSignature):
        return []
    program = export_signature(source) if isinstance(source, Signature) else source
    problems = problems_in(program, target, options)
    weights = sum(
        len(layers) * problem.operands[position].nbytes
        for problem, layers in problems.items()
        if (position := frozen_position(problem, target)) is not None
    )
    return [
        Task(
            problem,
            target,
            options.without_passes(),
            backend_for(target, options).generator_for(problem).tuning_key(problem),
            program.name
            if program.signature
            else " ".join([problem.label, *getattr(problem, "epilogue", ())]),
            count * len(layers),
            weights,
            tuple(dict.fromkeys(filter(None, layers))),
        )
        for problem, layers in problems.items()
    ]


def build_candidate(work: tuple[Task, str]) -> Artifact | StridewiseError:
    """Compile a task under one schedule. An error is returned, and not raised."""
    task, schedule = work
    try:
        return compile_candidate(task.problem, task.target, task.options, schedule)
    except StridewiseError as error:
        return error


def bundle_candidates(
    tasks: Sequence[Task],
    most: int,
    first_member: int,
    workers: int | None,
    progress: Callable[[int], AbstractContextManager[Callable[[str], None]]],
    complain: Callable[[str], None],
) -> tuple[list[BundledTask], list[Artifact]]:
    """Compile up to `most` candidates for each task, to be tuned where there is no compiler.

    Returns the tasks, and the artifacts that their members number from `first_member`.
    """
    work = []
    for task in tasks:
        schedules = mixed_schedules(task.problem, task.target, task.options)
        work += [(task, schedule) for schedule in itertools.islice(schedules, most)]
    artifacts: list[Artifact] = []
    bundled = []
    with Pool(workers or usable_workers(len(work))) as pool, progress(len(work)) as announce:
        results = zip(work, pool.map(build_candidate, work))
        for task, own in itertools.groupby(results, lambda pair: pair[0][0]):
            members: dict[str, int] = {}
            for number, ((_, schedule), result) in enumerate(own):
                announce(f"candidate {number + 1} for {task.label}")
                if isinstance(result, StridewiseError):
                    complain(f"{task.label}: candidate {number + 1} is left out: {result}")
                elif members or not number:
                    members[schedule] = first_member + len(artifacts)
                    artifacts.append(result)
            # Without the default there is nothing to compare against.
            bundled += [BundledTask(task, members)] if members else []
    return bundled, artifacts
