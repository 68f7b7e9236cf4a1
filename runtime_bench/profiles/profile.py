"""A whole profile in memory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from stridewise.files import PROFILE, check_writable
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import CaseCode, CaseResult, Environment
from stridewise.runtime_bench.profiles.store import write_profile


@dataclass(frozen=True, repr=False)
class Profile:
    """The results of one run, which print as a table. `code` is indexed by case key."""

    environment: Environment
    cases: Sequence[CaseResult]
    code: Mapping[str, CaseCode] = field(default_factory=dict)
    workload_id: str = ""
    # JSON values that belong to the whole run, by name.
    extras: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "cases", tuple(self.cases))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, code: bool = True) -> Self:
        """Read a `.swp` file.

        `code=False` leaves out the IR and the assembly, which are most of a file.
        """
        reader = ProfileReader(path)
        return cls(
            reader.environment,
            tuple(reader.cases()),
            reader.all_code() if code else {},
            reader.workload_id,
            reader.extras(),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.swp` file. If that fails, an earlier file at `path` is left as it was."""
        check_writable(Path(path), PROFILE)
        write_profile(
            Path(path), self.environment, self.workload_id, self.cases, self.code, self.extras
        )

    def __str__(self) -> str:
        # The table imports Rich, which saving and loading can do without.
        from stridewise.runtime_bench.profiles.table import profile_lines

        return "\n".join(line.plain for line in profile_lines(self))

    def __repr__(self) -> str:
        return f"Profile(cases={len(self.cases)}, device={self.environment.device!r})"
