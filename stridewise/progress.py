"""Shows what a long call is doing, and how far it has come."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A compile with fewer steps is over before a bar could be read.
_FEWEST_STEPS = 8
# A command that has a progress bar of its own adds a listener, and shows our text there.
listeners: list[Callable[[str], None]] = []


def doing(text: str) -> None:
    """Tell a command that shows its progress which step starts now."""
    if listeners and not multiprocessing.parent_process():
        listeners[-1](text)


@contextmanager
def counting(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Show progress through `total` steps, and yield the function to call after each one."""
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
    """Yield a function that shows a count of steps: to a listener, on a bar, or nowhere."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if listeners and total:
        yield lambda done: doing(f"{label}: {done} of {total}")
    elif total < _FEWEST_STEPS or not on_terminal or multiprocessing.parent_process():
        yield lambda done: None
    else:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
        stderr = Console(stderr=True)
        bar = Progress(label, *columns, console=stderr, transient=True, redirect_stdout=False)
        with bar:
            task = bar.add_task("", total=total)
            yield lambda done: bar.update(task, completed=done)
