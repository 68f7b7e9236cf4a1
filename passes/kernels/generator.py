"""The base class of kernel generators, and the text in which their schedules are stored."""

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
    """Turns one family's problems into kernel launches, on one backend.

    A *schedule* is a dataclass of the generator's choices, such as tile sizes. A generator with
    nothing to choose implements only `lower`.
    """

    # The class of the problems that it takes, and the classes of its schedules.
    family: ClassVar[Any]
    schedule_types: ClassVar[tuple[type, ...]] = ()
    # A stored tuning applies only to this version. Increment it when a change to the kernels gives
    # a schedule another meaning, or makes earlier winners poor choices.
    schedule_version: ClassVar[str] = "unversioned"

    def __init__(self, target: T, options: Options) -> None:
        self.target, self.options = target, options

    def serves(self, problem: Any) -> bool:
        """Return whether this generator can lower the problem."""
        return isinstance(problem, self.family)

    def serves_any_size(self, problem: P) -> bool:
        """Return whether it can lower a problem with dynamic shapes whose example it serves."""
        return True

    @abstractmethod
    def lower(
        self, library: KernelLibrary, problem: P, schedule: Any, operands: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        """Emit the problem's launches under a schedule, and return their results."""

    def writing_into(self, problem: P, copy: Any) -> P | None:
        """Return a problem that writes its result where the map `copy` would put it, or None.

        The copy is then needless. The new problem's last operand is the tensor that `copy` updates.
        """
        return None

    def reading_through(self, problem: P, position: int, copy: Any) -> P | None:
        """Return a problem that reads an operand from the source of the map `copy`, or None.

        `copy` produces the operand at `position`, and is then needless.
        """
        return None

    def default(self, problem: P) -> Any:
        """Return the schedule to use when the problem has no tuned one."""
        return None

    def generalized(self, problem: P, schedule: Any) -> Any:
        """Adapt a schedule that was chosen for typical sizes to a problem with dynamic shapes."""
        return schedule

    def accepts(self, problem: P, schedule: Any) -> bool:
        """Return whether a schedule that was tuned for a shorter epilogue fits this problem too."""
        return True

    def starts(self, problem: P) -> Sequence[Any]:
        """Return the tuner's starting points: schedules of different kinds, the likeliest first."""
        return ()

    def neighbours(self, problem: P, schedule: Any) -> Sequence[Any]:
        """Return the schedules that differ from `schedule` in one choice, the likeliest first."""
        return ()

    def allowances(self, problem: P) -> tuple[object, ...]:
        """Return what the options allow this problem's schedules to use, such as TF32.

        A tuning applies only where these are the same.
        """
        return (False,)

    def tuning_key(self, problem: P) -> Key:
        """Return the key under which this problem's tuned schedule is stored."""
        return key_of(problem, self.allowances(problem), self.target, self.schedule_version)

    def read_schedule(self, text: str) -> Any:
        """Parse the text that `schedule_to_text` wrote, or raise `FileFormatError`."""
        kinds = {kind.__name__: kind for kind in self.schedule_types}
        try:
            ((name, fields),) = json.loads(text).items()
            return from_json(kinds[name], fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FileFormatError(f"a stored schedule cannot be read: {error}") from None


def schedule_to_text(schedule: Any) -> str:
    """Return a schedule as JSON: an object that maps its class's name to its fields."""
    return json.dumps({type(schedule).__name__: to_json(schedule)})
