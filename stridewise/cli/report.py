"""`stridewise report`: prints or exports a saved profile."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from stridewise.errors import InvalidValueError


def report(
    path: Annotated[
        Path, typer.Argument(metavar="P.swp", help="A profile, from `run --output`, or a bundle.")
    ],
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print a CSV row for each case.")] = False,
    trace: Annotated[
        bool, typer.Option("--trace", help="Print a Chrome trace, for Perfetto.")
    ] = False,
    kernels: Annotated[
        bool | None,
        typer.Option(
            help="List every launch of each case. With --csv, print a row for each kernel.",
            show_default=False,
        ),
    ] = None,
    by: Annotated[
        Literal["kernel", "module", "class", "kind"] | None,
        typer.Option(help="Add up each case's launches by this.", case_sensitive=False),
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, help="Show only so many of the costliest groups.")
    ] = None,
) -> None:
    """Print or export a profile, or the resources that a bundle's kernels use."""
    from stridewise.formats.bundle import is_bundle
    from stridewise.runtime_bench.profiles import exports
    from stridewise.runtime_bench.profiles.grid import output_width, print_lines
    from stridewise.runtime_bench.profiles.profile import Profile
    from stridewise.runtime_bench.profiles.static_table import static_lines
    from stridewise.runtime_bench.profiles.table import print_profile
    from stridewise.runtime_bench.profiles.unrun import profile_of_bundle

    if json + csv + trace > 1:
        raise InvalidValueError("give only one of --json, --csv and --trace")
    profile = profile_of_bundle(path) if is_bundle(path) else Profile.load(path, code=False)
    if (by or top) and (json or csv or trace or not profile.environment.ran):
        raise InvalidValueError(
            "--by and --top are for a profile's table, not an export or a bundle"
        )
    if json:
        print(exports.as_json(profile))
    elif csv:
        print(exports.as_csv(profile, kernels=bool(kernels)), end="")
    elif trace:
        print(exports.as_trace(profile))
    elif not profile.environment.ran:
        print_lines(static_lines(profile, output_width()))
    else:
        print_profile(profile, kernels=kernels, by=by, top=top)
