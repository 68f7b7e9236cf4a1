"""Arguments and messages that commands share."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from stridewise.text import printable

# Exit statuses.
FAILURE = 1
USAGE = 2

# With more steps than this, progress is shown once a second.
_MOST_SHOWN_STEPS = 1000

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


def complain(message: str) -> None:
    print(*map(printable, message.splitlines()), sep="\n", file=sys.stderr)


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call as each step starts. Off a terminal it prints a line for each."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
    step = TextColumn("{task.description}", markup=False)
    # A thread that redraws the bar would disturb the timings.
    bar = Progress(
        *columns,
        step,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task, started, shown = bar.add_task("", total=total), 0, -math.inf

    def announce(name: str) -> None:
        nonlocal started, shown
        started += 1
        if total > _MOST_SHOWN_STEPS and time.monotonic() < shown + 1:
            return
        shown = time.monotonic()
        bar.update(task, completed=started - 1, description=printable(name), refresh=True)
        if bar.disable and total > 1:
            complain(f"[{started}/{total}] {name}")

    with ExitStack() as stack:
        if not bar.disable:
            stack.enter_context(bar)
        yield announce
