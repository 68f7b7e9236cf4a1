"""`stridewise run`: compiles, verifies and times a workload."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stridewise.cli import common
from stridewise.cli.common import FAILURE, complain
from stridewise.errors import InvalidValueError
from stridewise.files import check_not_among, check_writable

if TYPE_CHECKING:
    from stridewise.runtime_bench.workloads.selection import Selection

_WAYS = ("direct", "compile", "eager", "inductor", "stock", "fbgemm")


def run(
    words: common.WorkloadWords,
    selection: "Selection",
    target: common.TargetName = None,
    device: common.DeviceName = None,
    output: Annotated[
        Path | None, typer.Option(help="Write the profile to this .swp file.")
    ] = None,
    winograd: common.Winograd = True,
    tf32: common.Tf32 = False,
    via: Annotated[
        str, typer.Option(help=f"The ways of calling to time, from {', '.join(_WAYS)}.")
    ] = "direct,eager",
    seconds: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=3600,
            help="How long to time each way of calling a case: 0.3, or less for each of many "
            "reorders.",
        ),
    ] = None,
    kernels: Annotated[
        bool | None, typer.Option(help="List every launch. By default, only if there are few.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace --output, whatever it holds.")
    ] = False,
    splat: Annotated[
        float | None, typer.Option(help="Time on inputs filled with this value.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=10**6, help="Seconds after which a case counts as hung.")
    ] = 1800,
    cluster: common.Cluster = None,
    passes: common.Passes = None,
    plugins: common.Plugins = None,
    train: common.Train = False,
) -> None:
    """Compile, verify, time and profile each case, and print a table."""
    ways = [way.strip() for way in via.split(",")]
    if unknown := set(ways) - set(_WAYS):
        raise InvalidValueError(f"--via takes {', '.join(_WAYS)}; got {', '.join(sorted(unknown))}")
    if train and (cluster or splat is not None or set(ways) - {"direct", "eager"}):
        raise InvalidValueError("--train takes no --cluster or --splat, and of --via only eager")
    if output:
        check_not_among(output, [*words, *(plugins or ())])
        check_writable(output)

    from stridewise.cli.inputs import read_input
    from stridewise.cli.progress import Steps
    from stridewise.machine import keep_freed_memory
    from stridewise.runtime_bench.devices.registry import device_name
    from stridewise.runtime_bench.measure.cluster import run_on_cluster
    from stridewise.runtime_bench.measure.jobs import Settings
    from stridewise.runtime_bench.measure.known_ceilings import known_ceilings
    from stridewise.runtime_bench.measure.local import run_locally
    from stridewise.runtime_bench.measure.sweep import Runner, Sweep
    from stridewise.runtime_bench.measure.timing import Effort
    from stridewise.runtime_bench.profiles.ceilings import Ceilings
    from stridewise.runtime_bench.profiles.table import print_profile
    from stridewise.runtime_bench.runtime.precision import on_target

    keep_freed_memory()
    options = common.asked_options(winograd, tf32, passes, plugins)
    with Steps(0, long=True):
        work = read_input(words, target, device, selection.made_static("stock" in ways), train)
    peers = tuple(way for way in _WAYS[1:] if way in ways)
    if not cluster:
        options = on_target(options, work.target)
    effort = Effort() if seconds is None else Effort(seconds)
    brief = (
        Effort.shared_by(sum(job.shares_binary for job in work.jobs)) if seconds is None else None
    )
    name = "a cluster" if cluster else device_name(work.target, device)
    own = None if cluster else known_ceilings(work.target, device, complain)
    ceilings: dict[str, Ceilings] = {name: own} if own else {}
    settings = Settings(device, options, effort, brief, peers, complain, splat, timeout, own)
    runner: Runner = partial(run_on_cluster, cluster, target, ceilings) if cluster else run_locally
    progress = partial(Steps, long=len(work.jobs) > 1 or not work.jobs[0].signature)
    listed, totals = Sweep(work, settings, name, ceilings).run(runner, progress, output, overwrite)
    print_profile(listed, kernels=kernels, totals=totals)
    if work.errors or totals.statuses["wrong"] or totals.statuses["failed"]:
        raise typer.Exit(FAILURE)
