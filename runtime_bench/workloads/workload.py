"""What a workload holds, whatever it was read from."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.profiles.results import Recorded

# "other" is a line with no command: a comment, a header, a blank or other log output.
LineKind = Literal["case", "duplicate", "skipped", "error", "other"]


@dataclass
class Case:
    """A distinct problem. `origin` is where it first appears, as `file:line`."""

    signature: Signature
    origin: str
    count: int = 1
    # The name that the file gave it.
    label: str | None = None
    recorded: Recorded | None = None

    def add(self, count: int, recorded: Recorded | None) -> None:
        """More calls. A time that some of them lack says nothing of all."""
        own, self.recorded, self.count = self.recorded, None, self.count + count
        if own and recorded and own.device == recorded.device:
            each = own.each_us + (recorded.each_us - own.each_us) * count / self.count
            self.recorded = Recorded(each, own.device, own.shared or recorded.shared)


@dataclass
class Skipped:
    """An op that we do not implement."""

    op: str
    reason: str
    origin: str
    count: int = 1


@dataclass
class Workload:
    """`errors` has a message, with its file and line, for each line that could not be read."""

    cases: list[Case] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # How many lines of each kind there were. A line and its continuations count once.
    lines: Counter[LineKind] = field(default_factory=Counter)
    # A trace has calls in place of lines.
    calls: int | None = None
