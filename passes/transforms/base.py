"""The base class of passes, and the state that passes share during one compile."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from iree.compiler import ir

from stridewise.core.artifact import Options
from stridewise.core.targets import Target
from stridewise.passes.ir.launch import Definition
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.targets.base import Backend
from stridewise.passes.targets.registry import backend_for


@dataclass
class Compilation:
    """The settings of one compile."""

    target: Target
    options: Options = field(default_factory=Options)
    # Returns a problem's tuned schedule, or None. `tunings` records the lookups for the manifest.
    tuned: Callable[[Generator[Any, Any], Any], Any] = lambda generator, problem: None
    tunings: dict[str, str | None] = field(default_factory=dict)
    # Returns the schedule for a problem that has no tuned one.
    default: Callable[[Generator[Any, Any], Any], Any] = lambda own, problem: own.default(problem)
    # If this is set, kernels are only declared in the module, and it receives their definitions.
    defer: Callable[[Definition], None] | None = None
    # The positions of the arguments that the program updates. It returns their new values last.
    updates: Sequence[int] = ()
    # Whether a size depends on the data, so that a call runs in phases.
    has_phases: bool = False

    @cached_property
    def backend(self) -> Backend[Any]:
        """The backend for this target and these options."""
        return backend_for(self.target, self.options)


class Pass(ABC):
    """A transformation that takes valid IR to valid IR.

    Unless a subclass sets `name`, it is the class's name in kebab case, as in `swap-gelu`.
    """

    name: str
    # Whether programs are correct without it. A compile adds back a required pass that is left out.
    is_optional: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "-", cls.__name__).lower()

    @property
    def lowers(self) -> Collection[str]:
        """The names of the torch ops that it rewrites. `aten.add.*` stands for every overload."""
        return ()

    def summary(self) -> str:
        """Return the first line of the class's docstring, or of the module's for a pass of ours."""
        ours = self.__module__.startswith("stridewise.")
        return ((sys.modules[self.__module__] if ours else self).__doc__ or "").partition("\n")[0]

    @abstractmethod
    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        """Transform `module` in place."""
