"""The contents of a workload, whichever format it was read from."""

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
        """Add `count` more calls and average their time in.

        The time is dropped unless all the calls have one, from the same device.
        """
        own, self.recorded, self.count = self.recorded, None, self.count + count
        if own and recorded and own.device == recorded.device:
            each = own.each_us + (recorded.each_us - own.each_us) * count / self.count
            self.recorded = Recorded(each, own.device, own.shared or recorded.shared)


@dataclass
class Skipped:
    """An op that we do not implement, with where it first appears and how often."""

    op: str
    reason: str
    origin: str
    count: int = 1


@dataclass
class Workload:
    """The distinct cases of an input, with what was skipped or could not be read.

    `errors` has a message, with its file and line, for each line that could not be read.
    """

    cases: list[Case] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # How many lines of each kind there were. A line and its continuations count once.
    lines: Counter[LineKind] = field(default_factory=Counter)
    # How many calls a trace held, since it has no lines to count.
    calls: int | None = None
