"""Arguments and messages that commands share."""

import os
import sys
from typing import Annotated

import typer

from stridewise.text import printable

# Exit statuses.
FAILURE = 1
USAGE = 2

WorkloadWords = Annotated[
    list[str],
    typer.Argument(
        metavar="WORKLOAD",
        help="A MIOpenDriver command, a workload file, file.py:factory, a .pt2, a .mlir, a bundle, "
        "or - for standard input.",
        show_default=False,
    ),
]
TargetName = Annotated[
    str | None,
    typer.Option(
        help="cpu (the default), cpu:<llvm cpu name>, cuda[:sm_NN], rocm:<gfx>, "
        "vulkan[:arch], metal or auto."
    ),
]
Winograd = Annotated[bool, typer.Option(help="Allow Winograd kernels as well as direct ones.")]
Tf32 = Annotated[
    bool, typer.Option("--tf32", help="Let f32 products use TF32, on targets that have it.")
]
DeviceName = Annotated[
    str | None,
    typer.Option(help="cpu, cuda-sim, an IREE driver, or a URI from `stridewise devices`."),
]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]


def complain(message: str) -> None:
    print(*map(printable, message.splitlines()), sep="\n", file=sys.stderr)


def discard_output() -> None:
    """Once its reader has gone. Otherwise Python fails again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
