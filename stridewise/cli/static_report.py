"""What each kernel needs of its GPU, as far as that is known without one."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from stridewise.passes import artifact
from stridewise.passes.archive import unique_names
from stridewise.passes.artifact import Dispatch, Manifest
from stridewise.passes.backends.registry import backend_for
from stridewise.runtime_bench.profiles.grid import (
    Row,
    grid_lines,
    output_width,
    paragraph,
    print_lines,
)

_COLUMNS = {
    "registers": artifact.REGISTERS,
    "spills (B)": artifact.SPILL_BYTES,
    "shared memory (B)": artifact.SHARED_MEMORY_BYTES,
    "workgroup size": artifact.WORKGROUP_SIZE,
}


def print_static_report(manifests: Sequence[Manifest]) -> None:
    print_lines(_lines(manifests, output_width()))


def _lines(manifests: Sequence[Manifest], width: int | None) -> Iterator[Text]:
    target = manifests[0].target
    backend = backend_for(target)
    on_gpu = backend.reports_resources
    rows = []
    for name, manifest in zip(unique_names([m.name for m in manifests]), manifests):
        rows.append(Row(name, ()))
        for dispatch in manifest.dispatches:
            cells = _cells(dispatch, backend.matrix_unit(dispatch)) if on_gpu else ()
            kind = ", ".join(filter(None, (dispatch.kind, dispatch.tuning)))
            rows.append(Row(f"  {dispatch.name}", cells, kind, style="dim"))
    titles = (*_COLUMNS, "matrix units") if on_gpu else ()
    yield from paragraph(f"{target.name}: compiled, not run", width, "bold")
    yield Text()
    yield from grid_lines(Row("case and kernels", titles, "kind", style="bold"), rows, width)
    described = [d.resources for m in manifests for d in m.dispatches if d.resources]
    if any(artifact.REGISTERS not in resources for resources in described):
        yield Text()
        yield from paragraph(
            f"Registers and spills are unknown: {backend.why_no_registers()}.", width
        )


def _cells(dispatch: Dispatch, unit: str) -> tuple[str, ...]:
    known = dispatch.resources
    figures = [f"{known[key]:,}" if key in known else "-" for key in _COLUMNS.values()]
    instructions = known.get(artifact.MATRIX_INSTRUCTIONS)
    return (*figures, "-" if instructions is None else unit if instructions else "no")
