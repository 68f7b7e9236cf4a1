"""`stridewise run`."""

from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli.common import FAILURE, TargetName, Winograd, WorkloadWords, complain, progress
from stridewise.errors import InvalidValueError
from stridewise.files import check_writable

_WAYS = ("direct", "compile", "eager", "inductor", "stock")


def run(
    words: WorkloadWords,
    target: TargetName = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, an IREE driver, or a URI from `stridewise devices`.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write the profile to this .swp file.")
    ] = None,
    winograd: Winograd = True,
    via: Annotated[
        str, typer.Option(help=f"The ways of calling to time, from {', '.join(_WAYS)}.")
    ] = "direct,eager",
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to time each way of calling a case.")
    ] = 0.3,
    kernels: Annotated[
        bool | None, typer.Option(help="List each case's kernels. By default, if there are few.")
    ] = None,
) -> None:
    """Compile, verify, time and profile each case, and print a table."""
    ways = [way.strip() for way in via.split(",")]
    if unknown := set(ways) - set(_WAYS):
        raise InvalidValueError(f"--via takes {', '.join(_WAYS)}; got {', '.join(sorted(unknown))}")
    if output:
        check_writable(output)

    from stridewise.cli.inputs import read_input
    from stridewise.passes.artifact import Options
    from stridewise.runtime_bench.measure.jobs import Settings
    from stridewise.runtime_bench.measure.sweep import sweep
    from stridewise.runtime_bench.measure.timing import Effort, keep_freed_memory
    from stridewise.runtime_bench.profiles.table import print_profile

    keep_freed_memory()
    batch = read_input(words, target, device)
    peers = tuple(way for way in _WAYS[1:] if way in ways)
    settings = Settings(device, Options(winograd=winograd), Effort(seconds), peers, complain)
    with progress(len(batch.jobs)) as announce:
        profile = sweep(batch, settings, output, announce)
    print_profile(profile, kernels=kernels)
    if batch.errors or any(case.status in ("wrong", "failed") for case in profile.cases):
        raise typer.Exit(FAILURE)
