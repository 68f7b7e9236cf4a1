"""What a workload holds, whatever it was read from."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from stridewise.passes.signatures.signature import Signature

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
