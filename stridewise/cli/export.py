"""`stridewise export`: prints a workload as torch-dialect MLIR."""

from typing import TYPE_CHECKING

import typer

from stridewise.cli.common import FAILURE, WorkloadWords

if TYPE_CHECKING:
    from stridewise.runtime_bench.workloads.selection import Selection

# The marker at which MLIR's tools split a file.
CASE_SEPARATOR = "// -----"


def export(words: WorkloadWords, selection: "Selection") -> None:
    """Print each case as torch-dialect MLIR."""
    from stridewise import api
    from stridewise.cli.inputs import read_sources

    sources, workload = read_sources(words, selection)
    for number, source in enumerate(sources):
        if number:
            print(CASE_SEPARATOR)
        print(f"// {source.program.name}\n{api.export(source.program).mlir}")
    if workload.errors:
        raise typer.Exit(FAILURE)
