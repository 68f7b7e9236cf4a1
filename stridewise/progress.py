"""Shows what a long call is doing, and how far it has come."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A compile with fewer steps is over before a bar could be read.
_FEWEST_STEPS = 8
# A command that has a bar of its own shows the text there.
listeners: list[Callable[[str], None]] = []


def doing(text: str) -> None:
    """Says what starts now, to a command that shows its progress."""
    if listeners and not multiprocessing.parent_process():
        listeners[-1](text)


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
    if listeners and total:
        yield lambda done: doing(f"{label}: {done} of {total}")
    elif total < _FEWEST_STEPS or not on_terminal or multiprocessing.parent_process():
        yield lambda done: None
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
