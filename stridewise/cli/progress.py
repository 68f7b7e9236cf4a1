"""Progress on standard error: a bar on a terminal, and otherwise a line for each step."""

import math
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from stridewise.cli.common import complain
from stridewise.progress import listeners
from stridewise.text import printable

# With more steps than this, progress is shown once a second.
_MOST_SHOWN_STEPS = 1000


class Steps:
    """Call it as each step starts."""

    def __init__(self, total: int) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
        # A thread that redraws the bar would disturb the timings.
        self._bar = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total)
        self._total, self._started, self._shown = total, 0, -math.inf

    def __call__(self, name: str) -> None:
        self._started += 1
        if self._total > _MOST_SHOWN_STEPS and time.monotonic() < self._shown + 1:
            return
        self._shown = time.monotonic()
        self.detail(name)
        if self._bar.disable and self._total > 1:
            complain(f"[{self._started}/{self._total}] {name}")

    def detail(self, text: str) -> None:
        """Only on a terminal."""
        done = self._started - 1
        self._bar.update(self._task, completed=done, description=printable(text), refresh=True)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
            listeners.append(self.detail)
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            listeners.pop()
            self._bar.stop()
