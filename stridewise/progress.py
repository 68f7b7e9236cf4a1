"""Shows how far a long compile has come, on a terminal."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A compile with fewer steps is over before a bar could be read.
_FEWEST_STEPS = 8
# A command that has a bar of its own shows the text there.
listeners: list[Callable[[str], None]] = []


@contextmanager
def counting(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives what to call after each step."""
    done = 0

    def advance() -> None:
        nonlocal done
        done += 1
        show(done)

    with _display(label, total) as show:
        show(0)
        yield advance


@contextmanager
def _display(label: str, total: int) -> Iterator[Callable[[int], None]]:
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if total < _FEWEST_STEPS or not on_terminal or multiprocessing.parent_process():
        yield lambda done: None
    elif listeners:
        yield lambda done: listeners[-1](f"{label}: {done} of {total}")
    else:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
        )
        with progress.Progress(
            label, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task("", total=total)
            yield lambda done: bar.update(task, completed=done)
