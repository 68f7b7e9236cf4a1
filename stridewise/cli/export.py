"""`stridewise export`."""

import typer

from stridewise.cli.common import FAILURE, WorkloadWords

# The marker at which MLIR's tools split a file.
CASE_SEPARATOR = "// -----"


def export(words: WorkloadWords) -> None:
    """Print each case as torch-dialect MLIR."""
    from stridewise import api
    from stridewise.cli.inputs import read_cases

    workload = read_cases(words)
    for number, case in enumerate(workload.cases):
        if number:
            print(CASE_SEPARATOR)
        print(f"// {case.signature.name}\n{api.export(case.signature).mlir}")
    if workload.errors:
        raise typer.Exit(FAILURE)
