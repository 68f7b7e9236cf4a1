"""What a reader makes of one command or row."""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, cast

from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.profiles.results import Recorded
from stridewise.runtime_bench.workloads.limits import MAX_LINE_LENGTH, check_tensor_sizes

P = ParamSpec("P")


class Found(NamedTuple):
    signatures: tuple[Signature, ...]
    repeats: int = 1
    label: str | None = None
    warnings: tuple[str, ...] = ()
    recorded: Recorded | None = None


class Unimplemented(NamedTuple):
    op: str
    reason: str = "this op is not implemented"
    repeats: int = 1


class Broken(NamedTuple):
    cause: str


Outcome = Found | Unimplemented | Broken

LINE_TOO_LONG = Broken(f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters")


class SkipOp(UnsupportedError):
    """Raised within a parser for a valid problem that no signature can describe."""

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(f"{op}: {reason}")
        self.outcome = Unimplemented(op, reason)


def parser(parse: Callable[P, Outcome]) -> Callable[P, Outcome]:
    """Turns errors into outcomes, and remembers them all, since logs repeat their lines."""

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
    """A user's text for a message: in quotes, with escapes spelled out, and short."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
