"""`stridewise cache`: manages the caches of tuned schedules and compiled binaries."""

import json
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli.common import complain
from stridewise.core.serialization import to_json
from stridewise.errors import InvalidValueError
from stridewise.files import check_writable
from stridewise.formats.tuning_file import TuningFile, read_tunings
from stridewise.formats.tunings import Tuning
from stridewise.passes.cache import binaries, cache_folder, parse_size, size_limit, trim
from stridewise.passes.compiler.presence import has_compiler
from stridewise.passes.compiler.tuning_cache import with_own_file
from stridewise.runtime_bench.profiles import units

cache = typer.Typer(help="List, export, merge and prune the caches.", rich_markup_mode=None)

Filter = Annotated[
    str | None,
    typer.Option(
        "--filter", help="Take the results whose kernel, target or device has this regex."
    ),
]

_DAY_SECONDS = 86_400


@cache.callback(invoke_without_command=True)
def _by_default(context: typer.Context) -> None:
    if not context.invoked_subcommand:
        list_results()


@cache.command("list")
def list_results(
    pattern: Filter = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object a result.")
    ] = False,
) -> None:
    """List the tuning results, the newest first, and say how large the binary cache is."""
    from stridewise.cli.tuning_report import TITLES, cells_of
    from stridewise.runtime_bench.profiles.grid import Row, grid_lines, output_width, print_lines

    tunings = _matching(pattern)
    if as_json:
        for tuning in tunings:
            print(json.dumps(to_json(tuning) | {"stale": _is_stale(tuning)}))
    elif tunings:
        rows = [Row(t.label, cells_of(t), _origin(t), style="dim" * _is_stale(t)) for t in tunings]
        header = Row("kernel", TITLES, "measured", style="bold")
        print_lines(grid_lines(header, rows, output_width()))
    sizes = [entry.nbytes for entry in binaries()]
    complain(
        f"{cache_folder()}: {units.counted(len(tunings), 'tuning result')}; {len(sizes):,} "
        f"compiled, in {units.size(sum(sizes))} of at most {units.size(size_limit())}."
    )


@cache.command()
def export(
    path: Annotated[Path, typer.Argument(metavar="FILE.swt")], pattern: Filter = None
) -> None:
    """Add the tuning results to a file, which is created if need be."""
    check_writable(path)
    tunings = _matching(pattern)
    added = TuningFile(path).add(tunings)
    complain(f"Added {added:,} of {units.counted(len(tunings), 'result')} to {path}.")


@cache.command()
def merge(paths: Annotated[list[Path], typer.Argument(metavar="FILE.swt...")]) -> None:
    """Take in the results of other tuning files. The newest of each wins."""
    tunings = [tuning for path in paths for tuning in read_tunings(path)]
    added = with_own_file(lambda file: file.add(tunings))
    complain(f"Took {added:,} of {units.counted(len(tunings), 'result')}; the rest were not newer.")
    if stale := sum(map(_is_stale, tunings)):
        complain(f"{stale:,} are for another version of the kernels, and will not be used.")


@cache.command()
def prune(
    stale: Annotated[
        bool, typer.Option("--stale", help="Remove results for other versions of the kernels.")
    ] = False,
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Remove results older than this.")
    ] = None,
    pattern: Filter = None,
    max_size: Annotated[
        str | None, typer.Option(help="Cut the binaries down to this size, such as 500M or 0.")
    ] = None,
) -> None:
    """Remove the tuning results that meet every condition given, and the least used binaries."""
    limit = size_limit() if max_size is None else parse_size("--max-size", max_size)
    removed = 0
    if stale or older_than is not None or pattern:
        latest = time.time() - _DAY_SECONDS * (older_than or 0)
        doomed = [
            tuning
            for tuning in _matching(pattern)
            if (_is_stale(tuning) or not stale) and (older_than is None or tuning.measured < latest)
        ]
        removed = with_own_file(lambda file: file.remove(doomed)) if doomed else 0
    results = units.counted(removed, "tuning result")
    complain(f"Removed {results}, and {units.size(trim(limit))} of binaries.")


def _matching(pattern: str | None) -> list[Tuning]:
    try:
        search = re.compile(pattern or "").search
    except re.error as error:
        raise InvalidValueError(f"--filter is not a regular expression: {error}") from None
    tunings = with_own_file(TuningFile.all)
    return [t for t in tunings if search(f"{t.label} {t.key.machine} {t.device}")]


def _is_stale(tuning: Tuning) -> bool:
    """Return whether a tuning is for another version of the kernels.

    Only the compiler knows the versions, so without it nothing counts as stale.
    """
    if not has_compiler():
        return False
    from stridewise.passes.targets.registry import BACKENDS

    kinds = (kind for backend in BACKENDS.values() for kind in backend.generators)
    return all(tuning.key.generator != kind.schedule_version for kind in kinds)


def _origin(tuning: Tuning) -> str:
    day = datetime.fromtimestamp(tuning.measured, UTC).date()
    return f"{day} on {tuning.device}, {tuning.key.machine}{', stale' * _is_stale(tuning)}"
