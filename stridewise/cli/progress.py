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
_QUIET_SECONDS = 2


class Steps:
    """A progress display, to be called with each step's name as that step starts.

    Off a terminal, the details within a step are printed only if `long` is set.
    """

    def __init__(self, total: int, long: bool = False) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()) if total else ()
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
        self._long, self._work, self._quiet_until = long, "", -math.inf

    def __call__(self, name: str) -> None:
        self._started += 1
        if self._total > _MOST_SHOWN_STEPS and time.monotonic() < self._shown + 1:
            return
        self._shown = time.monotonic()
        if not self._bar.disable:
            self.detail(name)
        elif self._total > 1:
            complain(f"[{self._started}/{self._total}] {name}")

    def detail(self, text: str) -> None:
        """Show what the current step is doing.

        Off a terminal, messages that are equal up to their first colon are rate-limited.
        """
        if not self._bar.disable:
            self._bar.start()
            done = max(self._started - 1, 0)
            self._bar.update(self._task, completed=done, description=printable(text), refresh=True)
            return
        work = text.partition(":")[0]
        if self._long and (work != self._work or time.monotonic() > self._quiet_until):
            self._work, self._quiet_until = work, time.monotonic() + _QUIET_SECONDS
            complain(text)

    def __enter__(self) -> Self:
        listeners.append(self.detail)
        return self

    def __exit__(self, *exception: object) -> None:
        listeners.pop()
        if not self._bar.disable:
            self._bar.stop()
