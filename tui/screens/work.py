"""Dialogs that run `stridewise`, show what it is doing, and bring its results in."""

import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, TypeVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from stridewise.errors import StridewiseError
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.comparison import compare_case, differences
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.tui import cells
from stridewise.tui.cells import ESTIMATE, plain
from stridewise.tui.child import run_stridewise
from stridewise.tui.commands import Request, shell_line
from stridewise.tui.descriptions import noise_warning
from stridewise.tui.open_profile import OpenProfile, unused_path
from stridewise.tui.tables.changes import STYLE_OF_VERDICT
from stridewise.tui.tables.sides import side_table
from stridewise.tui.themes import BAD, COMPUTE, DOUBTFUL, MUTED
from stridewise.tui.widgets.small_table import SmallTable

T = TypeVar("T")

# The dialog's frame, padding and scroll bar.
_FRAME_WIDTH = 8
_LAST_MESSAGES = 8


class _WorkScreen(ModalScreen[T | None]):
    """A dialog that runs `_work` in the background, and returns `_result` when it closes."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,enter", "leave", "Close")]

    def __init__(self, heading: str, folder: Path) -> None:
        super().__init__()
        self._heading, self._folder, self._printed = heading, folder, list[str]()
        self._result: T | None = None

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as dialog:
            dialog.border_title, dialog.border_subtitle = self._heading, "esc stops it"
            yield Static(id="command")
            # No spinner: drawing one would take time from the kernels that are being timed.
            yield Static(id="outcome")
            yield Static(id="output")

    def on_mount(self) -> None:
        self._perform()

    def action_leave(self) -> None:
        self.dismiss(self._result)

    async def _work(self) -> None:
        raise NotImplementedError

    @work(group="rerun")
    async def _perform(self) -> None:
        try:
            await self._work()
        except (StridewiseError, OSError) as error:
            self._say(plain(str(error), BAD))
        if self.is_current:
            printed = cells.paragraphs("\n".join(self._printed))
            self.query_one("#output", Static).update(Content(printed))
            self.query_one(".dialog").border_subtitle = "esc closes"

    @property
    def _columns(self) -> int:
        return min(self.app.size.width, 110) - _FRAME_WIDTH

    def _say(self, *lines: Content) -> None:
        self.query_one("#outcome", Static).update(Content("\n").join(lines))

    async def _stridewise(self, words: Sequence[str], *unshown: str) -> int:
        self.query_one("#command", Static).update(plain(f"$ {shell_line(words)}", COMPUTE))
        self._say(plain("Starting…", MUTED))
        done = await run_stridewise(
            [*words, *unshown],
            self._folder,
            self._columns,
            lambda line: self._say(plain(line, MUTED)),
        )
        self._printed += [done.output, *(done.messages[-_LAST_MESSAGES:] if done.status else ())]
        return done.status


class StartScreen(_WorkScreen[Path]):
    """A dialog that runs a new workload, and returns the path of its profile.

    It stays open if anything went wrong.
    """

    def __init__(self, words: Sequence[str], folder: Path) -> None:
        super().__init__("New run", folder)
        self._words = [part for word in words for part in _apart(word)]

    async def _work(self) -> None:
        words = ["run", *self._words]
        if "--output" not in words[:-1]:
            words += ["--output", unused_path(self._folder, "run").name]
        path = self._folder / words[words.index("--output") + 1]
        status = await self._stridewise(words, "--no-kernels")
        self._result = path if path.is_file() and status in (0, 1) else None
        if status or not self._result:
            raise StridewiseError(f"The run ended with status {status}.")
        self.action_leave()


def _apart(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--output=") else [word]


class RerunScreen(_WorkScreen[str]):
    """A dialog that runs a request, adds the result to the profile, and returns the case's key."""

    def __init__(self, request: Request, profile: OpenProfile, folder: Path) -> None:
        super().__init__(request.heading, folder)
        self._request, self._profile = request, profile

    async def _work(self) -> None:
        request, command = self._request, self._request.command
        if request.tuning and (
            status := await self._stridewise(command.words("tune", *request.tuning))
        ):
            raise StridewiseError(f"Tuning ended with status {status}.")
        with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
            path = Path(folder, "again.swp")
            status = await self._stridewise(command.words(), "--no-kernels", "--output", str(path))
            again = Profile.load(path) if path.exists() else None
        if not (again and again.cases):
            raise StridewiseError(f"The run ended with status {status} and no result.")
        if not status:
            # The table below says the same.
            self._printed.pop()
        case = self._named(again.cases[0])
        await asyncio.to_thread(self._profile.absorb, replace(again, cases=[case]), self._folder)
        self._result = case.key
        self._say(*self._outcome(case, again), plain(f"Saved in {self._profile.path.name}.", MUTED))
        title = "Side by side" if request.recorded else "On its own"
        rows = [*filter(None, [request.recorded]), case]
        sides = SmallTable(title, side_table(request.recorded), rows)
        await self.query_one(".dialog").mount(sides, after="#outcome")

    def _named(self, case: CaseResult) -> CaseResult:
        """Return the case with its name in the table. A known case keeps its name and count."""
        if known := next((each for each in self._profile.cases if each.key == case.key), None):
            return replace(case, name=known.name, count=known.calls)
        return replace(case, name=": ".join(filter(None, (self._request.label, case.name))))

    def _outcome(self, case: CaseResult, again: Profile) -> Iterator[Content]:
        if not (recorded := self._request.recorded):
            return
        environments = self._profile.environment, again.environment
        old, new = (
            units.duration(c.median_us) if c.median_us else c.status for c in (recorded, case)
        )
        if (promised := self._request.promised_us) and recorded.median_us and case.median_us:
            saved = units.added_time(recorded.median_us - case.median_us).removeprefix("+")
            yield plain(
                f"It promised to save {units.duration(promised)}, and saved {saved}.", "bold"
            )
        if case.key != recorded.key:
            yield plain(f"As recorded {old}, this way {new}.", "bold")
        else:
            pair = compare_case(recorded, case, *environments)
            verdict = plain(pair.verdict, STYLE_OF_VERDICT.get(pair.verdict, ""))
            yield Content.assemble(f"Recorded {old}, now {new}: ", verdict).stylize("bold")
            if change := pair.change:
                margin = units.percent(change.margin)
                yield plain(f"Change {ESTIMATE}{units.change(change.ratio)}, margin {margin}.")
                if change.caveat:
                    caveat = f"Drift cannot be told from a real change: {change.caveat}."
                    yield plain(caveat, DOUBTFUL)
        for warning in filter(None, (*differences(*environments), noise_warning(case))):
            yield plain(f"Warning: {warning}", DOUBTFUL).truncate(self._columns, ellipsis=True)
