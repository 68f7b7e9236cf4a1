"""Arguments and messages that commands share."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stridewise.passes.compiler.presence import require_compiler
from stridewise.text import printable

if TYPE_CHECKING:
    from stridewise.core.artifact import Options

# Exit statuses.
FAILURE = 1
USAGE = 2

WorkloadWords = Annotated[
    list[str],
    typer.Argument(
        metavar="WORKLOAD",
        help="A MIOpenDriver command, a workload file or a trace, file.py:factory, a .pt2, "
        ".onnx or .mlir, a bundle, or - for standard input.",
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
Winograd = Annotated[bool, typer.Option(help="Allow Winograd kernels.")]
Tf32 = Annotated[
    bool, typer.Option("--tf32", help="Let f32 matmuls and convolutions use TF32, if supported.")
]
Passes = Annotated[
    str | None,
    typer.Option(help="The passes to run, with commas: ours, a plugin's, MLIR's, or default."),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        metavar="FILE.py",
        help="Load this file's passes. Without --passes they run first.",
    ),
]
DeviceName = Annotated[
    str | None,
    typer.Option(help="cpu, cuda-sim, an IREE driver, or a URI from `stridewise devices`."),
]
Train = Annotated[
    bool, typer.Option("--train", help="Take a model's training step, forward and backward.")
]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]


def asked_options(
    winograd: bool, tf32: bool, passes: str | None, plugins: list[Path] | None
) -> "Options":
    """Return the compiler options that the command line asks for.

    A wrong pass name or plugin file is refused now, and not once for each case.
    """
    from stridewise.runtime_bench.runtime.precision import chosen_options

    options = chosen_options(winograd, tf32, passes, plugins or ())
    if options != options.without_passes():
        require_compiler("running passes")
        from stridewise.passes.compiler.pipeline import chosen_passes

        chosen_passes(options)
    return options


def complain(message: str) -> None:
    """Print a message or a progress note to standard error, with control characters escaped."""
    print(*map(printable, message.splitlines()), sep="\n", file=sys.stderr)


def discard_output() -> None:
    """Redirect standard output to the null device, after its reader has closed the pipe.

    Otherwise Python fails again when it flushes at exit.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
