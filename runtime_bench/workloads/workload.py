"""What a workload holds, whatever it was read from."""

from dataclasses import dataclass, field

from stridewise.passes.signatures.signature import Signature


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
