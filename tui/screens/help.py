"""The help dialog and its text."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen

from stridewise.tui.widgets.facts import Fact, Facts

_SECTIONS: dict[str, list[Fact]] = {
    "Tables": [
        ("↑ ↓ j k", "Move. So do page up, page down, home, end and the mouse."),
        ("← →", "Show more columns."),
        ("tab", "Go between the cases and the kernels."),
        ("enter", "Open the case or the kernel, or fold the group."),
        ("/", "Filter. Escape clears it."),
        ("s S i", "Sort by the next or previous column, or invert. Or click a title."),
        ("g", "Group: kernels by kind, op, module or class; cases by op, layouts or status."),
        ("x", "Go to the next wrong or failed case."),
    ],
    "A case or a kernel": [
        ("1 2 3 4", "Choose a tab."),
        ("/ n N", "Search the code, and go to the next or previous match."),
        ("w", "Show the whole IR after a pass, or only what changed."),
        ("a", "Show or hide the IR's locations."),
        ("m", "Show a model's tree of modules, its classes, timeline and memory."),
        ("escape", "Go back."),
    ],
    "Running, on this machine": [
        ("n", "Start a run on a workload or a model."),
        ("r c", "Re-run the case, or copy its command."),
        ("a", "Try the first advice that needs no edit, and see what it saves."),
        ("t", "Tune the case, or the selected part of a model. Then re-run it."),
        ("e", "Take the selected layer or module out, as a case of its own."),
        ("v", "Try the case in another layout or type, side by side."),
    ],
    "The dashboard": [
        ("d b", "Compare with before the last re-run, or a baseline. There, choose another."),
        ("o", "Open another profile."),
        ("l", "Switch between light and dark."),
        ("ctrl+p", "Open the command palette."),
        ("q", "Quit."),
    ],
    "Figures": [
        ("-", "Not measured."),
        ("≈", "An estimate. GFLOP/s and GB/s count the problem's operations and bytes."),
        ("share", "Of calls x median. Bars are drawn against the longest."),
        ("═══", "Time in copies: kernels that only move, pad, fill or pack data."),
        ("roofline", "The least time that the device's ceilings allow, over the median."),
        ("vs torch", "Torch's median over ours. Above 1, stridewise is faster."),
    ],
}


class HelpScreen(ModalScreen[None]):
    """A dialog that lists the keys, and explains how to read the figures."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark", "dismiss", "Close")]

    def compose(self) -> ComposeResult:
        """Yield a panel for each section of the help."""
        with VerticalScroll(classes="dialog") as dialog:
            dialog.border_title = "Help"
            dialog.border_subtitle = "↑ ↓ scroll · esc closes"
            for title, facts in _SECTIONS.items():
                yield Facts(title, [(keys.ljust(8), meaning) for keys, meaning in facts])
