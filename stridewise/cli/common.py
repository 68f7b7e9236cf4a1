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
DeviceName = Annotated[
    str | None, typer.Option(help="cpu, an IREE driver, or a URI from `stridewise devices`.")
]
Filter = Annotated[
    str | None, typer.Option("--filter", help="Keep the cases whose name has this regex.")
]
Sample = Annotated[int | None, typer.Option(min=1, help="Take this many cases, at random.")]
Seed = Annotated[int, typer.Option(help="Which sample to take.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Give convolutions this batch.")]
Dtype = Annotated[str | None, typer.Option(help="Give every case this type.")]
Layouts = Annotated[
    str | None, typer.Option(help="Take each convolution in these, such as NCHW,NHWC.")
]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]


def complain(message: str) -> None:
    print(*map(printable, message.splitlines()), sep="\n", file=sys.stderr)
