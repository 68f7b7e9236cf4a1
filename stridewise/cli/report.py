"""`stridewise report`."""

from pathlib import Path
from typing import Annotated

import typer

from stridewise.errors import InvalidValueError


def report(
    path: Annotated[Path, typer.Argument(metavar="P.swp", help="A profile, from `run --output`.")],
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print a CSV row for each case.")] = False,
    trace: Annotated[
        bool, typer.Option("--trace", help="Print a Chrome trace of the medians, for Perfetto.")
    ] = False,
    kernels: Annotated[
        bool | None,
        typer.Option(
            help="List each case's kernels, as a small profile does unasked. "
            "With --csv, print a row for each kernel.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Print or export a profile."""
    from stridewise.runtime_bench.profiles import exports
    from stridewise.runtime_bench.profiles.profile import Profile
    from stridewise.runtime_bench.profiles.table import print_profile

    if json + csv + trace > 1:
        raise InvalidValueError("give only one of --json, --csv and --trace")
    profile = Profile.load(path, code=False)
    if json:
        print(exports.as_json(profile))
    elif csv:
        print(exports.as_csv(profile, kernels=bool(kernels)), end="")
    elif trace:
        print(exports.as_trace(profile))
    else:
        print_profile(profile, kernels=kernels)
