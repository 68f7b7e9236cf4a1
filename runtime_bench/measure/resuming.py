"""Opens a sweep's profile: a new one, or one that an interrupted run of the same sweep left."""

from collections.abc import Callable, Set
from dataclasses import replace
from pathlib import Path

from stridewise.errors import FileFormatError, InvalidValueError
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
    """A finished run of the same sweep is run again. Any other file is replaced only on request."""
    if overwrite or not path.exists() or not path.stat().st_size:
        return ProfileWriter.create(path, environment, workload_id)
    advice = "choose another --output, or pass --overwrite"
    try:
        earlier = ProfileReader(path)
    except FileFormatError as error:
        raise InvalidValueError(f"{error}: {advice}") from None
    if earlier.workload_id != workload_id:
        raise InvalidValueError(f"{path} is the profile of another workload or options: {advice}")
    done = {summary.key for summary in earlier.summaries()}
    if keys <= done or not done:
        return ProfileWriter.create(path, environment, workload_id)
    if replace(earlier.environment, started=environment.started) != environment:
        raise InvalidValueError(f"{path} was begun on another device or software version: {advice}")
    tell(f"resuming {path}: {len(done)} of {len(keys)} cases are done")
    return ProfileWriter.resume(path)
