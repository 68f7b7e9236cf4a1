"""`stridewise check`: verifies and times a built-in set of cases on a device."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli import common
from stridewise.cli.common import FAILURE, complain
from stridewise.errors import InvalidValueError
from stridewise.files import check_writable, sole_writer


def check(
    target: Annotated[
        str | None, typer.Option(help="What to compile for. By default, the best device here.")
    ] = None,
    device: common.DeviceName = None,
    budget: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="No case starts after this long.")
    ] = 300,
    output: Annotated[
        Path | None, typer.Option(help="Write the profile to this .swp file.")
    ] = None,
    pattern: Annotated[
        str,
        typer.Option("--filter", metavar="REGEX", help="Only cases whose name or group matches."),
    ] = "",
    only_list: Annotated[
        bool, typer.Option("--list", help="Name the cases in order, and run none.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=10**6, help="Seconds after which a case counts as hung.")
    ] = 300,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace --output, whatever it holds.")
    ] = False,
) -> None:
    """Verify every kind of kernel on a device, and time each beside torch."""
    if output:
        check_writable(output)
    try:
        wanted = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise InvalidValueError(f"--filter {pattern!r} is no regular expression: {error}") from None

    from stridewise.runtime_bench.devices.registry import device_for, find_target

    resolved = find_target(target or (None if device else "auto"), device)
    found = device_for(resolved, device)
    name = found.name_for(resolved)

    from stridewise.cli.progress import Steps
    from stridewise.passes.targets.registry import backend_for
    from stridewise.runtime_bench.check.cases import cases_for
    from stridewise.runtime_bench.check.runner import EFFORT, run_cases
    from stridewise.runtime_bench.check.summary import Summary
    from stridewise.runtime_bench.measure.environment import describe_environment
    from stridewise.runtime_bench.measure.jobs import Settings
    from stridewise.runtime_bench.measure.resuming import open_profile
    from stridewise.runtime_bench.profiles.grid import output_width, print_lines
    from stridewise.runtime_bench.profiles.profile import Profile
    from stridewise.runtime_bench.profiles.table import print_profile

    cases = [c for c in cases_for(resolved, found) if wanted.search(f"{c.group}: {c.name}")]
    if not cases:
        raise InvalidValueError(f"no case matches --filter {pattern!r}: --list names them all")
    if only_list:
        print(*(f"{case.group}: {case.name}" for case in cases), sep="\n")
        return
    settings, summary = Settings(device, effort=EFFORT, timeout=timeout), Summary(cases)
    shared = ["--target", resolved.backend if resolved.device_name else resolved.name]
    flags = backend_for(resolved).flags()
    environment = describe_environment(
        found, name, resolved.name, flags, EFFORT, [*shared, *settings.flags]
    )
    complain(f"Checking {name} ({resolved.name}), for about {budget:g} s.")
    with ExitStack() as stack:
        if output:
            stack.enter_context(sole_writer(output))
            # With no keys to finish, an earlier check's profile is replaced, never resumed.
            opened = open_profile(output, environment, "check", set(), overwrite, complain)
            writer = stack.enter_context(opened)
        announce = stack.enter_context(Steps(len(cases)))
        for case, (result, code) in run_cases(cases, resolved, settings, budget):
            announce(f"{case.name}: {result.status}")
            summary.reached.append((case, result))
            if output:
                writer.add(result, code)
    # A line for each case: the profile has the kernels and the memory plans.
    brief = [replace(result, arena_bytes=None, transfer_us=None) for _, result in summary.reached]
    print_profile(Profile(environment, brief), kernels=False)
    print_lines(summary.lines(output_width()))
    if summary.faults:
        raise typer.Exit(FAILURE)
