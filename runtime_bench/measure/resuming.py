"""Opens a sweep's profile: a new one, or one that an interrupted run of the same sweep left."""

import re
from collections.abc import Callable, Set
from dataclasses import replace
from pathlib import Path

from stridewise.errors import FileFormatError, InvalidValueError
from stridewise.runtime_bench.profiles.comparison import differences
from stridewise.runtime_bench.profiles.reader import ProfileReader
from stridewise.runtime_bench.profiles.results import Environment
from stridewise.runtime_bench.profiles.store import ProfileWriter


def open_profile(
    path: Path,
    environment: Environment,
    workload_id: str,
    keys: Set[str],
    overwrite: bool,
    tell: Callable[[str], None],
) -> ProfileWriter:
    """Return a writer for `path`, which resumes an interrupted run of the same sweep.

    A finished run of the same sweep is run again. Any other file is replaced only with `overwrite`.
    """
    if overwrite or not path.exists() or not path.stat().st_size:
        return ProfileWriter.create(path, environment, workload_id)
    advice = "choose another --output, or pass --overwrite"
    try:
        earlier = ProfileReader(path)
    except FileFormatError as error:
        raise InvalidValueError(f"{error}: {advice}") from None
    changes = _changes(earlier.environment, environment)
    if earlier.workload_id != workload_id:
        known = f" ({changes})" if changes else ""
        raise InvalidValueError(
            f"{path} is the profile of another workload or options{known}: {advice}"
        )
    done = {summary.key for summary in earlier.summaries()}
    if keys <= done or not done:
        return ProfileWriter.create(path, environment, workload_id)
    if changes:
        raise InvalidValueError(
            f"cannot resume {path} ({changes}): run it as it was begun, {advice}"
        )
    tell(f"resuming {path}: {len(done)} of {len(keys)} cases are done")
    return ProfileWriter.resume(path)


def _changes(before: Environment, after: Environment) -> str:
    """Describe how two environments differ, quoting only the timing methods' differing clauses."""

    def without_shared(own: Environment, other: Environment) -> Environment:
        shared = re.split("[;,] ", other.timing_method)
        clauses = [part for part in re.split("[;,] ", own.timing_method) if part not in shared]
        return replace(own, timing_method=", ".join(clauses))

    return "; ".join(differences(without_shared(before, after), without_shared(after, before)))
