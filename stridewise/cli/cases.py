"""`stridewise cases`: lists the cases that a workload holds."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stridewise.cli.common import FAILURE, USAGE, WorkloadWords, complain
from stridewise.core.artifact import Interface
from stridewise.core.layout import lettered
from stridewise.core.serialization import to_json
from stridewise.core.spec import TensorInfo
from stridewise.text import printable

if TYPE_CHECKING:
    from stridewise.passes.frontend.program import Program
    from stridewise.runtime_bench.workloads.selection import Selection
    from stridewise.runtime_bench.workloads.workload import Case, Workload


def cases(
    words: WorkloadWords,
    selection: "Selection",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a case.")] = False,
) -> None:
    """List the distinct cases of a workload, with their counts. Compiles nothing."""
    from stridewise.cli.inputs import bundle_among, models_among
    from stridewise.runtime_bench.workloads.reading import read_workload

    if bundle := bundle_among(words):
        _list_bundle(bundle, selection, as_json)
        return
    if models := models_among(words, selection):
        _list_models([model.export() for model in models], as_json)
        return
    workload = read_workload(words, selection.deconv)
    chosen = selection.apply(workload.cases) if workload.cases else []
    if as_json:
        for case in chosen:
            print(json.dumps(case.signature.to_json() | {"count": case.count}))
    elif chosen:
        _print_table(chosen)
    for message in (*_notices(workload), _summary(workload)):
        complain(printable(message))
    if not workload.cases:
        raise typer.Exit(USAGE)
    if workload.errors:
        raise typer.Exit(FAILURE)


def _list_models(programs: list["Program"], as_json: bool) -> None:
    if not as_json:
        print("count  case")
    for program in programs:
        inputs, outputs = program.interface.inputs, program.interface.outputs
        if as_json:
            tensors = to_json({"inputs": inputs, "outputs": outputs})
            print(json.dumps({"op": "model", "name": program.name, **tensors, "count": 1}))
            continue
        print(printable(f"    1  {program.name}"))
        _print_tensors(program.interface)


def _print_tensors(interface: Interface) -> None:
    for each in map(TensorInfo.of, (*interface.inputs, *interface.outputs)):
        layout = lettered(each.layout)
        print(printable(f"         {each.name}: {each.dtype} {list(each.shape)} {layout}"))


def _list_bundle(path: Path, selection: "Selection", as_json: bool) -> None:
    from stridewise.formats.bundle import read_index

    entries = selection.among(read_index(path), lambda entry: (entry.name, entry.label))
    if as_json:
        for entry in entries:
            tensors = {"inputs": entry.interface.inputs, "outputs": entry.interface.outputs}
            described = entry.signature or {"op": "model", "name": entry.name, **to_json(tensors)}
            print(json.dumps({**described, "count": entry.count}))
    else:
        print("count  case")
        for entry in entries:
            print(printable(f"{entry.count:>5}  {entry.name}  {entry.label or ''}".rstrip()))
            if not entry.signature:
                _print_tensors(entry.interface)
    built = f"compiled for {entries[0].target} with IREE {entries[0].iree_version}"
    complain(f"Distinct cases: {len(entries):,}, {built}.")


def _print_table(cases: list["Case"]) -> None:
    """Print the cases as plain text, because Rich would take minutes to lay out a large sweep."""
    rows = [("count", "GFLOP", "case", "from")]
    for case in cases:
        source = f"{case.origin} {case.label}" if case.label else case.origin
        gflop = f"{case.signature.flops / 1e9:.3f}"
        rows.append((str(case.count), gflop, case.signature.name, printable(source)))
    widths = [max(map(len, column)) for column in zip(*rows)]
    for count, gflop, name, source in rows:
        print(f"{count:>{widths[0]}}  {gflop:>{widths[1]}}  {name:<{widths[2]}}  {source}")


def _notices(workload: "Workload") -> list[str]:
    skips = [f"{s.origin}: skipped {s.count} x {s.op}: {s.reason}" for s in workload.skipped]
    return [*workload.warnings, *skips, *workload.errors]


def _summary(workload: "Workload") -> str:
    lines = workload.lines
    tally = (
        f"Lines: {lines['case']:,} new, {lines['duplicate']:,} duplicate, "
        f"{lines['skipped']:,} skipped, {lines['error']:,} unreadable, "
        f"{lines['other']:,} with no command."
    )
    if workload.calls is not None:
        skipped = sum(op.count for op in workload.skipped)
        tally = f"Calls: {workload.calls:,}, of which {skipped:,} are skipped."
    if workload.cases:
        return f"Distinct cases: {len(workload.cases):,}. {tally}"
    if workload.skipped or workload.errors:
        return f"No usable cases. {tally}"
    return (
        "No usable cases: found no MIOpenDriver command, oneDNN descriptor or log line, cuDNN "
        "call or trace, and no table header with "
        "in_channels, out_channels, height and filter_height."
    )
