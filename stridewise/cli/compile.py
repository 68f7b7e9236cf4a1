"""`stridewise compile`: compiles a workload ahead of time, into a bundle or an IREE module."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stridewise.cli import common
from stridewise.cli.common import FAILURE, complain
from stridewise.errors import InvalidValueError, StridewiseError
from stridewise.files import BUNDLE, MODULE, check_not_among, check_writable, files_named_by
from stridewise.formats.bundle import MODULE_SUFFIX

if TYPE_CHECKING:
    from stridewise.core.artifact import Artifact
    from stridewise.runtime_bench.workloads.selection import Selection


def compile(
    words: common.WorkloadWords,
    selection: "Selection",
    target: common.TargetName = None,
    output: Annotated[
        Path | None, typer.Option(help="Write a bundle (.swb), or a plain IREE module (.vmfb).")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(help="Write each case's IR and assembly under this folder.")
    ] = None,
    winograd: common.Winograd = True,
    tf32: common.Tf32 = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Cases to compile at once. By default, one a core.")
    ] = None,
    candidates: Annotated[
        int | None,
        typer.Option(min=2, help="Add this many schedules for each kernel, for `tune` to race."),
    ] = None,
    strip: Annotated[
        bool, typer.Option("--strip", help="Leave out the IR, the examples and their results.")
    ] = False,
    passes: common.Passes = None,
    plugins: common.Plugins = None,
) -> None:
    """Compile every case into a bundle.

    It also prints the GPU resources that each kernel uses.
    """
    plain = bool(output and output.suffix.lower() == MODULE_SUFFIX)
    if dump:
        _check_dump_spares(dump, words)
    if output:
        check_not_among(output, words)
        check_writable(output, MODULE if plain else BUNDLE)
    elif strip:
        raise InvalidValueError("--strip needs --output, the bundle to write")
    if candidates and (plain or not output):
        raise InvalidValueError("--candidates needs --output, the bundle to put them in")

    from stridewise.cli.inputs import bundle_among, read_sources
    from stridewise.cli.progress import Steps
    from stridewise.formats.bundle import Member, read_index, unique_names, write_archive
    from stridewise.runtime_bench.devices.registry import find_target

    asked = common.asked_options(winograd, tf32, passes, plugins)
    sources, workload = read_sources(words, selection.made_static(plain))
    if plain and len(sources) > 1:
        raise InvalidValueError(f"a .vmfb holds one case, not {len(sources):,}: --filter chooses")
    if not target and (bundle := bundle_among(words)):
        target = read_index(bundle)[0].target
    resolved = find_target(target)
    for op in workload.skipped:
        complain(f"{op.origin}: skipped {op.op}: {op.reason}")

    from stridewise.passes.compiler.parallel import CompileTask, compile_all
    from stridewise.passes.frontend.program import Program
    from stridewise.runtime_bench.profiles.grid import output_width, print_lines
    from stridewise.runtime_bench.profiles.static_table import static_lines
    from stridewise.runtime_bench.profiles.unrun import unrun_profile
    from stridewise.runtime_bench.runtime.kernel import with_reference
    from stridewise.runtime_bench.tuning.discovery import bundle_candidates, tasks_in
    from stridewise.runtime_bench.tuning.tasks import merged

    names = unique_names([source.program.name for source in sources])
    tasks = [
        CompileTask(source.program, resolved, source.options_for(resolved, asked), folder)
        for source, folder in zip(sources, _dump_folders(dump, names))
    ]
    members, to_tune, results = [], [], compile_all(tasks, jobs)
    with Steps(len(tasks)) as announce:
        for name, source, task in zip(names, sources, tasks):
            announce(name)
            if isinstance(result := next(results), StridewiseError):
                complain(f"{name}: {result}")
            else:
                if strip and not plain:
                    result = result.stripped()
                elif output and not plain and isinstance(program := source.program, Program):
                    result = replace(result, reference=program.reference)
                    result = with_reference(result, program.model)
                members.append(Member(result, source.count, source.label))
                if candidates:
                    to_tune += tasks_in(source.program, source.count, resolved, task.options)
    if members:
        if output and plain:
            _write_module(output, members[0].artifact)
        elif output:
            index, extra = bundle_candidates(
                merged(to_tune), candidates or 0, len(members), jobs, Steps, complain
            )
            write_archive(output, members, index, [e.stripped() for e in extra] if strip else extra)
            also = f", and {len(extra):,} candidates," if candidates else ""
            complain(f"Wrote {len(members):,} of {len(tasks):,} cases{also} to {output}.")
        else:
            complain("No bundle was written: --output names one.")
        compiled = unrun_profile([member.artifact.manifest for member in members])
        print_lines(static_lines(compiled, output_width()))
    if workload.errors or len(members) < len(tasks):
        raise typer.Exit(FAILURE)


def _write_module(path: Path, artifact: "Artifact") -> None:
    from stridewise.passes.compiler.driver import write_plain_module

    write_plain_module(path, artifact)
    sides = artifact.manifest.interface.inputs, artifact.manifest.written
    taken, given = (
        ", ".join(f"{spec.name} ({spec.dtype} {list(spec.memory_shape)})" for spec in specs)
        for specs in sides
    )
    complain(f"Wrote {path}. In memory order, its function main takes {taken}, and gives {given}.")


def _check_dump_spares(dump: Path, words: list[str]) -> None:
    """Raise if the files that `--dump` writes could replace one of the inputs."""
    for path in map(Path.resolve, files_named_by(words)):
        has_dump_name = re.fullmatch(r"(\d+|kernel)-.*\.mlir", path.name)
        if path.is_relative_to(dump.resolve()) and has_dump_name:
            raise InvalidValueError(
                f"the dump may replace its own input, {path}: choose another --dump"
            )


def _dump_folders(dump: Path | None, names: list[str]) -> list[Path | None]:
    """Return each case's dump folder: `dump` itself for one case, and subfolders for several."""
    if not dump:
        return [None] * len(names)
    try:
        dump.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidValueError(f"cannot make the folder {dump}: {error.strerror}") from None
    if len(names) == 1:
        return [dump]
    slugs = ("-".join(re.findall(r"\w+", name))[:100] for name in names)
    return [dump / f"{number:03}-{slug}" for number, slug in enumerate(slugs)]
