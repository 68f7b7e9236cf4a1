"""What turns one family's problems into launches, on one backend."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from iree.compiler import ir

from stridewise.core.artifact import Options
from stridewise.core.serialization import from_json, to_json
from stridewise.core.targets import Target
from stridewise.errors import FileFormatError
from stridewise.formats.tunings import Key, key_of
from stridewise.passes.ir.launch import KernelLibrary

P = TypeVar("P")
T = TypeVar("T", bound=Target)


class Generator(ABC, Generic[P, T]):
    """A schedule is a dataclass of its choices. One with nothing to choose has only `lower`."""

    # The type of its problems, and those of its schedules.
    family: ClassVar[Any]
    schedule_types: ClassVar[tuple[type, ...]] = ()
    # A stored tuning applies only under this name. Count it up when a change to the kernels gives
    # a schedule another meaning, or makes earlier winners poor choices.
    schedule_version: ClassVar[str] = "unversioned"

    def __init__(self, target: T, options: Options) -> None:
        self.target, self.options = target, options

    def serves(self, problem: Any) -> bool:
        return isinstance(problem, self.family)

    @abstractmethod
    def lower(
        self, library: KernelLibrary, problem: P, schedule: Any, operands: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        """Emits the launches, and returns the results."""

    def writing_into(self, problem: P, copy: Any) -> P | None:
        """The problem that also does the work of the map `copy`, which reads its result.

        Its last operand is then the tensor that `copy` changes.
        """
        return None

    def reading_through(self, problem: P, position: int, copy: Any) -> P | None:
        """The problem whose operand is what the map `copy` would have copied it from."""
        return None

    def default(self, problem: P) -> Any:
        return None

    def generalized(self, problem: P, schedule: Any) -> Any:
        """For a problem whose sizes change, from a schedule for its typical ones."""
        return schedule

    def accepts(self, problem: P, schedule: Any) -> bool:
        """Return whether a schedule that was tuned for a shorter epilogue fits this problem too."""
        return True

    def starts(self, problem: P) -> Sequence[Any]:
        """Schedules that differ in kind, the most promising first."""
        return ()

    def neighbours(self, problem: P, schedule: Any) -> Sequence[Any]:
        """Those that differ from one in a single choice, the most promising first."""
        return ()

    def allowances(self, problem: P) -> tuple[object, ...]:
        """What the options let its schedules use. A tuning holds only where they are the same."""
        return (False,)

    def tuning_key(self, problem: P) -> Key:
        """Return the key under which this problem's tuned schedule is stored."""
        return key_of(problem, self.allowances(problem), self.target, self.schedule_version)

    def read_schedule(self, text: str) -> Any:
        kinds = {kind.__name__: kind for kind in self.schedule_types}
        try:
            ((name, fields),) = json.loads(text).items()
            return from_json(kinds[name], fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FileFormatError(f"a stored schedule cannot be read: {error}") from None


def schedule_to_text(schedule: Any) -> str:
    return json.dumps({type(schedule).__name__: to_json(schedule)})
