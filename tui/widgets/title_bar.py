"""The line at the top of each screen."""

from textual.content import Content
from textual.widgets import Static

from stridewise.tui.cells import plain
from stridewise.tui.themes import COMPUTE, MUTED


class TitleBar(Static):
    """A line with the program's name, the screen's subject and muted remarks."""

    def __init__(self, subject: str, *remarks: str) -> None:
        super().__init__(_line(subject, *remarks))

    def show(self, subject: str, *remarks: str) -> None:
        """Replace the subject and the remarks."""
        self.update(_line(subject, *remarks))


def _line(subject: str, *remarks: str) -> Content:
    brand = (" stridewise ", f"bold $background on {COMPUTE}")
    after = plain(f"  {' · '.join(remarks)}", MUTED)
    return Content.assemble(brand, " ", plain(subject, "bold"), after)
