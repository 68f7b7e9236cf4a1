"""The dashboard's Textual app, which holds the open profiles and moves between screens."""

import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from stridewise.errors import StridewiseError
from stridewise.tui.cells import paragraphs
from stridewise.tui.open_profile import OpenProfile
from stridewise.tui.screens.overview import OverviewScreen
from stridewise.tui.screens.picker import PickerScreen
from stridewise.tui.themes import DARK, LIGHT


class Dashboard(App[None]):
    """The app that browses a profile, and compares it with a baseline if there is one.

    Profiles are offered from `folder`, and new runs start in it.
    """

    TITLE = "stridewise"
    CSS_PATH = "dashboard.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (100, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("l", "switch_light", "Light or dark", show=False, tooltip="Switch the theme"),
        Binding("question_mark", "help", "Help", tooltip="List the keys"),
        Binding("q", "quit", "Quit"),
    ]

    def __init__(
        self,
        profile: OpenProfile | None = None,
        baseline: OpenProfile | None = None,
        *,
        folder: Path = Path(),
    ) -> None:
        super().__init__()
        self.profile = profile
        self.baseline = baseline
        self.folder = folder
        self.trusted: set[str] = set()
        # Over SSH every frame of an animation is traffic.
        self.animation_level = "none"
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        self.theme = DARK.name

    def on_mount(self) -> None:
        """Show the profile or the comparison, or ask for a profile if none was given."""
        if self.profile is None:
            self.action_choose_profile()
            return
        self.push_screen(OverviewScreen(self.profile))
        if self.baseline:
            self.action_compare()

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        """Yield the palette's commands: each key that has a tooltip, and a few of Textual's own."""
        actions = set()
        for node, binding, enabled, tooltip in screen.active_bindings.values():
            if enabled and tooltip and not binding.system and binding.action not in actions:
                actions.add(binding.action)
                run = partial(self.run_action, binding.action, node)
                key = self.get_key_display(binding)
                yield SystemCommand(binding.description, f"{tooltip} ({key})", run)
        for command in super().get_system_commands(screen):
            if command.title in ("Theme", "Screenshot", "Quit"):
                yield command

    def action_help(self) -> None:
        """Open the help dialog."""
        from stridewise.tui.screens.help import HelpScreen

        self.push_screen(HelpScreen())

    def action_switch_light(self) -> None:
        """Switch between the light and the dark theme."""
        self.theme = LIGHT.name if self.current_theme.dark else DARK.name

    def action_choose_profile(self) -> None:
        """Ask for a profile, and open it in place of the current one."""
        self.push_screen(PickerScreen("Open a profile", self.folder), self._open)

    def action_choose_baseline(self) -> None:
        """Ask for a baseline, and compare the current profile with it."""
        self.push_screen(PickerScreen("Choose a baseline", self.folder), self._compare_with)

    def action_compare(self) -> None:
        """Compare the profile with the baseline, or else with its state before the last re-run.

        If there is neither, ask for a baseline.
        """
        # This import pulls in the detail screens, which the first paint can do without.
        from stridewise.tui.screens.comparison import ComparisonScreen

        baseline = self.baseline
        if not baseline and self.profile and self.profile.earlier:
            baseline = self._opened(self.profile.earlier)
        if self.profile is None or baseline is None:
            self.action_choose_baseline()
        elif isinstance(self.screen, ComparisonScreen):
            self.switch_screen(ComparisonScreen(self.profile, baseline))
        else:
            self.push_screen(ComparisonScreen(self.profile, baseline))

    def action_new_run(self) -> None:
        """Ask for a workload, run it, and open the resulting profile."""
        from stridewise.tui.screens.questions import WorkloadScreen
        from stridewise.tui.screens.work import StartScreen

        def start(words: list[str] | None) -> None:
            if words:
                self.trusted.add(words[0].rpartition(":")[0] or words[0])
                self.push_screen(StartScreen(words, self.folder), self._show_run)

        bundle = self.profile.path if self.profile and not self.profile.environment.ran else None
        self.push_screen(WorkloadScreen(shlex.quote(str(bundle)) if bundle else ""), start)

    async def show_case(self, key: str | None) -> None:
        """Go back to the overview, and select the case that was just run.

        The screens above the overview are closed, because they show the result that it replaced.
        """
        if key:
            await self._pop_until(lambda screen: isinstance(screen, OverviewScreen))
            if isinstance(overview := self.screen, OverviewScreen):
                await overview.follow()
                overview.cases.table.seek(lambda case: case.key == key)

    async def _show_run(self, path: Path | None) -> None:
        if profile := path and self._opened(path):
            await self._pop_until(lambda screen: screen is self.screen_stack[0])
            self.profile = profile
            await self.push_screen(OverviewScreen(profile))

    async def _pop_until(self, is_wanted: Callable[[Screen[Any]], bool]) -> None:
        while not is_wanted(self.screen):
            await self.pop_screen()

    def _opened(self, path: Path) -> OpenProfile | None:
        try:
            return OpenProfile(path)
        except StridewiseError as error:
            self.notify(paragraphs(str(error)), severity="error", markup=False)
            return None

    def _open(self, profile: OpenProfile | None) -> None:
        if profile:
            show = self.switch_screen if self.profile else self.push_screen
            self.profile = profile
            show(OverviewScreen(profile))
        elif self.profile is None:
            self.exit()

    def _compare_with(self, baseline: OpenProfile | None) -> None:
        if baseline:
            self.baseline = baseline
            self.action_compare()
