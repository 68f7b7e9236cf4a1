"""A WORKLOAD argument to the jobs that it holds."""

from collections.abc import Sequence
from functools import partial

from stridewise.cli.common import complain
from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.measure.jobs import Batch, Job
from stridewise.runtime_bench.workloads.reading import read_workload
from stridewise.runtime_bench.workloads.workload import Workload


def read_cases(words: Sequence[str]) -> Workload:
    """Reports the lines that could not be read, and raises if nothing else is left."""
    workload = read_workload(words)
    for message in (*workload.warnings, *workload.errors):
        complain(message)
    if not workload.cases:
        skipped = "".join(f"\nskipped {op.op}: {op.reason}" for op in workload.skipped[:10])
        raise InvalidValueError(f"{words[0]} holds no case that can be compiled{skipped}")
    return workload


def read_input(words: Sequence[str], target_name: str | None) -> Batch:
    from stridewise.passes.compiler.driver import compile_signature
    from stridewise.passes.compiler.targets import compiler_flags, resolve_target

    workload = read_cases(words)
    target = resolve_target(target_name or "cpu")
    jobs = [
        Job(
            case.signature,
            partial(compile_signature, case.signature, target),
            case.count,
            case.label,
        )
        for case in workload.cases
    ]
    return Batch(jobs, target, compiler_flags(target), workload.skipped, workload.errors)
