"""The outcome of reading one command or row: it is found, unimplemented or broken."""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, cast

from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.profiles.results import Recorded
from stridewise.runtime_bench.workloads.limits import MAX_LINE_LENGTH, check_tensor_sizes

P = ParamSpec("P")


class Found(NamedTuple):
    """The signatures that a command or row describes, each called `repeats` times."""

    signatures: tuple[Signature, ...]
    repeats: int = 1
    label: str | None = None
    warnings: tuple[str, ...] = ()
    recorded: Recorded | None = None


class Unimplemented(NamedTuple):
    """A valid command or row that is skipped, because we do not implement its problem."""

    op: str
    reason: str = "this op is not implemented"
    repeats: int = 1


class Broken(NamedTuple):
    """A command or row that could not be read."""

    cause: str


Outcome = Found | Unimplemented | Broken

LINE_TOO_LONG = Broken(f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters")


class SkipOp(UnsupportedError):
    """The error that a parser raises for a valid problem that no signature can describe."""

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(f"{op}: {reason}")
        self.outcome = Unimplemented(op, reason)


def parser(parse: Callable[P, Outcome]) -> Callable[P, Outcome]:
    """Wrap a parser to turn its errors into outcomes, and to cache them, since logs repeat lines.

    The wrapper also checks the size of each tensor against the limit.
    """

    def guarded(*args: P.args, **kwargs: P.kwargs) -> Outcome:
        try:
            outcome = parse(*args, **kwargs)
            if isinstance(outcome, Found):
                for signature in outcome.signatures:
                    check_tensor_sizes(signature)
        except SkipOp as skip:
            return skip.outcome
        except InvalidValueError as error:
            return Broken(str(error))
        return outcome

    return cast(Callable[P, Outcome], functools.lru_cache(maxsize=2**15)(guarded))


def quoted(text: str) -> str:
    """Return a user's text for use in a message: quoted, escaped, and cut to 60 characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
