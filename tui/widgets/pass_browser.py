"""The passes of a compilation, and what each did to the IR."""

import asyncio
from collections.abc import Sequence
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import OptionList

from stridewise.core.artifact import Stage
from stridewise.tui.cells import plain
from stridewise.tui.code_lines import diff_lines, listing_lines, without_locations
from stridewise.tui.themes import MUTED
from stridewise.tui.widgets.code_panel import CodePanel


class PassBrowser(Horizontal):
    """A list of passes, beside the IR after the highlighted one, as a diff or in full."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Search", tooltip="Find text in the IR"),
        Binding("w", "toggle_whole", "Whole/diff", tooltip="Show the whole IR, or what changed"),
        Binding("a", "toggle_locations", "Locations", show=False, tooltip="Show or hide locations"),
    ]

    def __init__(self, stages: Sequence[Stage]) -> None:
        super().__init__()
        self._stages = stages
        self._whole = self._locations = False
        self._code = CodePanel("mlir", id="pass-code")
        idle = [i > 0 and stage.ir == stages[i - 1].ir for i, stage in enumerate(stages)]
        names = [plain(stage.name, MUTED if same else "") for stage, same in zip(stages, idle)]
        self._passes = OptionList(*names, classes="panel")
        self._passes.border_title = "Passes"

    def compose(self) -> ComposeResult:
        """Yield the list of passes and the code panel."""
        yield self._passes
        yield self._code

    def on_mount(self) -> None:
        """Say so if the profile holds no IR."""
        if not self._stages:
            self._code.show("IR", (), "The profile holds no IR for this case.")

    def on_option_list_option_highlighted(self) -> None:
        """Show the IR of the pass under the cursor."""
        self._show_stage()

    def action_search(self) -> None:
        """Open the code panel's search prompt."""
        self._code.action_search()

    def action_toggle_whole(self) -> None:
        """Switch between the whole IR and the diff against the previous pass."""
        self._whole = not self._whole
        self._show_stage()

    def action_toggle_locations(self) -> None:
        """Show or hide the source locations in the IR."""
        self._locations = not self._locations
        self._show_stage()

    @work(exclusive=True)
    async def _show_stage(self) -> None:
        if (index := self._passes.highlighted) is None:
            return
        stage, shown = self._stages[index], str if self._locations else without_locations
        if self._whole or index == 0:
            self._code.show(stage.name, listing_lines(shown(stage.ir)), "The IR is empty.")
            return
        previous = self._stages[index - 1]
        # A whole model's diff can take seconds.
        lines = await asyncio.to_thread(diff_lines, shown(previous.ir), shown(stage.ir))
        added, removed = (sum(line.change == sign for line in lines) for sign in "+-")
        title = f"{stage.name}  +{added:,} -{removed:,}"
        self._code.show(title, lines, "This pass changed nothing.")
