"""Formats the GPU resources that each kernel uses, as far as they are known without running it."""

from collections.abc import Iterator

from rich.text import Text

from stridewise.core import artifact
from stridewise.core.artifact import Dispatch
from stridewise.core.targets import mma_instruction, names_a_cpu
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.grid import Row, grid_lines, paragraph
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import KernelResult

_COLUMNS = {
    "registers": artifact.REGISTERS,
    "spills (B)": artifact.SPILL_BYTES,
    "shared (B)": artifact.SHARED_MEMORY_BYTES,
    "threads": artifact.WORKGROUP_SIZE,
}
_TITLES = (*_COLUMNS, "matrix units", "grid", "occupancy", "limited by")
_ROOMY = 180


def static_lines(profile: Profile, width: int | None) -> Iterator[Text]:
    """Yield a table of each kernel's grid and, for a GPU target, its resources and occupancy."""
    target, rows = profile.environment.target, []
    on_gpu = not names_a_cpu(target)
    # Then a kernel takes two lines: its name with its kind, and its figures.
    is_crowded = bool(on_gpu and width and width < _ROOMY)
    for case in profile.cases:
        rows.append(Row(case.name, ()))
        for kernel in case.kernels:
            dispatch = kernel.dispatch
            tail = ", ".join(filter(None, (dispatch.kind, dispatch.tuning, dispatch.module)))
            cells = _cells(kernel, target) if on_gpu else [grid_of(dispatch)]
            label = f"  {dispatch.name}" + f"  {tail}" * is_crowded
            rows.append(Row(label, cells, "" if is_crowded else tail, style="dim"))
    yield from paragraph(f"{target}: compiled, not run", width, "bold")
    yield Text()
    label, tail = ("", "") if is_crowded else ("case and kernels", "kind")
    header = Row(label, _TITLES if on_gpu else ["grid"], tail, style="bold")
    yield from grid_lines(header, rows, width)
    resources = (kernel.dispatch.resources for case in profile.cases for kernel in case.kernels)
    if any(each and artifact.REGISTERS not in each for each in resources):
        why = "the driver allocates registers when it loads a kernel"
        if target.startswith("cuda"):
            why = f"no ptxas that knows {target} was found (pip install nvidia-cuda-nvcc)"
        elif target.startswith("vulkan:rdna"):
            why = f"no RADV that compiles them for {target} was found (Mesa 25 has one)"
        yield Text()
        note = f"Registers and spills are unknown, and so is occupancy: {why}."
        yield from paragraph(note, width)


def grid_of(dispatch: Dispatch) -> str:
    """Format a launch's grid, such as "64x4", without its trailing ones."""
    sizes = "x".join(map(str, dispatch.grid))
    return sizes.removesuffix("x1").removesuffix("x1") or units.UNMEASURED


def matrix_unit_of(dispatch: Dispatch, target: str) -> str:
    """Return the name of the MMA instruction that a kernel uses, "no", or a dash if unknown."""
    if not (count := dispatch.resources.get(artifact.MATRIX_INSTRUCTIONS)):
        return units.UNMEASURED if count is None else "no"
    if (dispatch.schedule or "").startswith("wgmma"):
        return "wgmma" + ", serialized" * (artifact.SERIALIZED_WGMMA in dispatch.resources)
    return mma_instruction(target) or "yes"


def _cells(kernel: KernelResult, target: str) -> list[str]:
    dispatch, occupancy = kernel.dispatch, kernel.occupancy
    known = dispatch.resources
    return [
        *(f"{known[key]:,}" if key in known else units.UNMEASURED for key in _COLUMNS.values()),
        matrix_unit_of(dispatch, target),
        grid_of(dispatch),
        units.percent(occupancy.fraction if occupancy else None),
        (occupancy.limit if occupancy else None) or units.UNMEASURED,
    ]
