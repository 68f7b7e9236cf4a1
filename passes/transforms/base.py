"""What a pass is, and what passes share during one compile."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from iree.compiler import ir

from stridewise.passes.artifact import Dispatch, Options
from stridewise.passes.kernels.lowering import Scheduler, default_scheduler
from stridewise.passes.targets import Target
from stridewise.passes.tuning.records import Key


@dataclass
class Compilation:
    """The settings of one compile, and the kernels generated so far, by symbol."""

    target: Target
    options: Options = field(default_factory=Options)
    scheduler: Scheduler = default_scheduler
    kernels: dict[str, Dispatch] = field(default_factory=dict)
    # Gives the tuned schedule under a problem's key, if any. `tunings` keeps what it gave.
    tuned: Callable[[Key], str | None] = lambda key: None
    tunings: dict[str, str | None] = field(default_factory=dict)


class Pass(ABC):
    """Takes valid IR to valid IR."""

    name: ClassVar[str]

    @abstractmethod
    def apply(self, module: ir.Operation, compilation: Compilation) -> None: ...
