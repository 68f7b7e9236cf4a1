"""Arguments and messages that commands share."""

import sys
from typing import Annotated

import typer

from stridewise.text import printable

# Exit statuses.
FAILURE = 1
USAGE = 2

# A MIOpenDriver command may follow unquoted, and its flags are not ours.
TAKES_DRIVER_FLAGS = {"ignore_unknown_options": True}

WorkloadWords = Annotated[
    list[str],
    typer.Argument(
        metavar="WORKLOAD",
        help="A MIOpenDriver command, a workload file, or - for standard input.",
        show_default=False,
    ),
]
TargetName = Annotated[str, typer.Option(help="cpu, or cpu:<llvm cpu name>.")]
Winograd = Annotated[bool, typer.Option(help="Allow Winograd kernels as well as direct ones.")]


def complain(message: str) -> None:
    print(*map(printable, message.splitlines()), sep="\n", file=sys.stderr)
