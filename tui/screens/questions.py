"""Dialogs that ask one thing before a run."""

import os
import shlex
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from stridewise.runtime_bench.profiles.results import CaseResult
from stridewise.tui.cells import plain
from stridewise.tui.themes import BAD, COMPUTE, MUTED

_LAYOUTS = {"NHWC": "Channels last (NHWC)", "NCHW": "Channels first (NCHW)"}
_TYPES = ("bf16", "f16", "f32")
_EXAMPLES = """\
model.py:build --train       a training step
model.onnx --dtype bf16      a model
trace.json --sample 20       a trace, a log or a table
conv -n 4 -c 64 -k 64 -F 1   a MIOpenDriver command"""


def _dialog(title: str, keys: str) -> Vertical:
    dialog = Vertical(classes="dialog")
    dialog.border_title, dialog.border_subtitle = title, keys
    return dialog


class ConsentScreen(ModalScreen[bool]):
    """A dialog that asks whether to run the model file that a profile names."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n,escape,q", "dismiss(False)", "No"),
    ]

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def compose(self) -> ComposeResult:
        """Yield the file's path, and a warning that its code would run."""
        with _dialog("Run this file?", "y runs it · n does not"):
            yield Static(plain(self._path, COMPUTE))
            yield Static("The profile names it as its model. Its code would run with your rights.")


class VariantScreen(ModalScreen[tuple[str, str]]):
    """A dialog that asks for a layout or a dtype. It returns an option of `run` and its value."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "Close")]

    def __init__(self, case: CaseResult) -> None:
        super().__init__()
        layouts = _LAYOUTS if case.is_whole_model or case.op == "conv" else {}
        self._changes = {title: ("--layouts", name) for name, title in layouts.items()}
        self._changes |= {f"In {name}": ("--dtype", name) for name in _TYPES}

    def compose(self) -> ComposeResult:
        """Yield the list of the layouts and dtypes that apply to the case."""
        with _dialog("Try it another way", "enter runs it · esc closes"):
            yield OptionList(*self._changes)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        """Close the dialog, and return the chosen option and its value."""
        self.dismiss(self._changes[str(event.option.prompt)])


class WorkloadScreen(ModalScreen[list[str]]):
    """A dialog that asks for a workload. It returns the arguments of `stridewise run`."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Close")]

    def __init__(self, suggestion: str) -> None:
        super().__init__()
        self._suggestion = suggestion

    def compose(self) -> ComposeResult:
        """Yield the input line and some examples."""
        with _dialog("New run", "enter runs it · esc closes"):
            yield Static("A workload or a model, and any options of `stridewise run`:")
            line = Input(self._suggestion, compact=True)
            line.cursor_blink = False
            yield line
            yield Static(Content.styled(_EXAMPLES, MUTED), id="examples")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        """Split the line as a shell would and return its words, or show why it cannot be split."""
        try:
            if words := shlex.split(event.value):
                self.dismiss([os.path.expanduser(word) for word in words])
        except ValueError as error:
            self.query_one("#examples", Static).update(plain(str(error), BAD))
