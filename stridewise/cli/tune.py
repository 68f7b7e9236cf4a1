"""`stridewise tune`: autotunes the schedules of a workload's kernels."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stridewise.cli import common
from stridewise.cli.common import FAILURE, complain
from stridewise.errors import InvalidValueError, StridewiseError
from stridewise.files import check_writable

if TYPE_CHECKING:
    from stridewise.cli.inputs import Source
    from stridewise.core.artifact import Options
    from stridewise.core.targets import Target
    from stridewise.runtime_bench.tuning.gains import Piece
    from stridewise.runtime_bench.tuning.tasks import BundledTask, Task
    from stridewise.runtime_bench.workloads.selection import Selection


def tune(
    words: common.WorkloadWords,
    selection: "Selection",
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For all kernels together. By default, 30 for each."),
    ] = None,
    target: common.TargetName = None,
    device: common.DeviceName = None,
    winograd: common.Winograd = True,
    tf32: common.Tf32 = False,
    output: Annotated[
        Path | None, typer.Option(help="Add the winners to this .swt file too, to carry elsewhere.")
    ] = None,
    cluster: common.Cluster = None,
    passes: common.Passes = None,
    plugins: common.Plugins = None,
    train: common.Train = False,
) -> None:
    """Search each kernel's schedules, and store the winners."""
    from stridewise.cli.inputs import bundle_among, names_model, read_sources
    from stridewise.cli.progress import Steps
    from stridewise.cli.tuning_report import print_results, reporting_progress
    from stridewise.formats.tuning_file import TuningFile
    from stridewise.passes.compiler.tuning_cache import own_path
    from stridewise.runtime_bench.devices.registry import default_target, find_target, require_clock
    from stridewise.runtime_bench.tuning.cluster import tune_on_cluster
    from stridewise.runtime_bench.tuning.tasks import bundled_tasks
    from stridewise.runtime_bench.tuning.tuner import Tuner, check_budget, in_tuning_order

    require_clock(device, "tuning")
    check_budget(budget)
    options = common.asked_options(winograd, tf32, passes, plugins)
    if output:
        check_writable(output)
        TuningFile(output).all()
    bundle, unread = None if train else bundle_among(words), False
    models: dict[str, list[Piece]] = {}
    carried: Sequence[BundledTask]
    carried = bundled_tasks(bundle) if bundle and not (target or cluster) else ()
    if bundle and carried and (passes or plugins or not _will_serve(bundle, carried, tf32)):
        target = carried[0].task.target.name
        carried = ()
    if carried:
        chosen = selection.among(carried, lambda each: (each.task.label, None))
        tasks = in_tuning_order([[each.task for each in chosen]], budget)
    elif train or names_model(words):
        from stridewise.cli.model_tuning import read_for_tuning, report_gains

        resolved = find_target(target, device)
        with Steps(0, long=True):
            models, of_models = read_for_tuning(words, selection, resolved, device, options, train)
        tasks = in_tuning_order([of_models], budget)
    else:
        sources, workload = read_sources(words, selection)
        unread = bool(workload.errors)
        found = _found_in(sources, find_target(target, device), options)
        tasks = in_tuning_order(found, budget)
    if not tasks:
        raise InvalidValueError(f"{words[0]} holds no convolution or matmul to tune")
    results = []
    with reporting_progress(len(tasks)) as report:
        if cluster:
            name = target or default_target(device)
            outcomes = tune_on_cluster(cluster, name, device, tasks, budget, complain)
        else:
            members = {each.task.key: each.members for each in carried}
            tuner = Tuner(device, report, bundle if carried else None, members)
            outcomes = tuner.run(tasks, budget)
        for task, outcome in outcomes:
            if cluster:
                report(task, 0, 1)
            if output and not isinstance(outcome, StridewiseError):
                TuningFile(output).add([outcome])
            results.append((task, outcome))
    print_results(results, unreached=len(results) < len(tasks), path=output or own_path())
    if models and not cluster:
        report_gains(models, graphs_only=train)
    if unread or any(isinstance(outcome, StridewiseError) for _, outcome in results):
        raise typer.Exit(FAILURE)


def _will_serve(bundle: Path, carried: Sequence["BundledTask"], tf32: bool) -> bool:
    """Return whether a bundle's candidates can be raced as they are, without compiling others."""
    from stridewise.formats.bundle import read_artifact
    from stridewise.formats.upgrades import refusal
    from stridewise.passes.compiler.presence import has_compiler
    from stridewise.runtime_bench.runtime.precision import allows_tf32, has_tf32

    target = carried[0].task.target
    for number in (number for each in carried for number in each.members.values()):
        if fault := read_artifact(bundle, number).manifest.fault:
            if not has_compiler():
                most = max(2, *(len(each.members) for each in carried))
                raise refusal(str(bundle), fault, f"{shlex.quote(str(bundle))} --candidates {most}")
            complain(f"{bundle} holds {fault}, so its candidates are compiled afresh.")
            return False
    wants_tf32 = tf32 and has_tf32(target)
    return not wants_tf32 or all(allows_tf32(each.task.options) for each in carried)


def _found_in(
    sources: Sequence["Source"], target: "Target", options: "Options"
) -> Iterator[list["Task"]]:
    """Yield each case's tuning tasks, the costliest case first as far as is known untraced."""
    from stridewise.passes.signatures.signature import Signature
    from stridewise.runtime_bench.tuning.discovery import tasks_in
    from stridewise.runtime_bench.tuning.tasks import rough_cost

    def cost(source: "Source") -> int:
        if not isinstance(signature := source.program, Signature):
            return 0
        nbytes = sum(spec.nbytes for spec in (*signature.arguments, *signature.results))
        return source.count * rough_cost(signature.flops, nbytes)

    for source in sorted(sources, key=cost, reverse=True):
        yield tasks_in(source.program, source.count, target, source.options_for(target, options))
