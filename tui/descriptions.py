"""Builds the labelled values that describe a kernel, a case and a run.

Headlines are the few figures at the top of a screen. Facts are the rows of a framed panel.
"""

from collections.abc import Sequence

from textual.content import Content

from stridewise.core.layout import lettered
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.advice import Advice
from stridewise.runtime_bench.profiles.ceilings import Roof
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.findings import finding_for
from stridewise.runtime_bench.profiles.groups import FEW_LAUNCHES, By, groups_of
from stridewise.runtime_bench.profiles.results import STANDINGS, CaseResult, Environment
from stridewise.runtime_bench.profiles.static_table import grid_of
from stridewise.tui import cells
from stridewise.tui.cells import ESTIMATE, plain
from stridewise.tui.open_profile import RunTotals
from stridewise.tui.tables.kernels import KernelRow
from stridewise.tui.themes import COPY
from stridewise.tui.widgets.facts import Fact
from stridewise.tui.widgets.headlines import Headline

COUNTERS = "Counters, from the simulator"
_NOT_RUN = plain("compiled, not run")
_NOT_TIMED = ("simulated", plain("not timed"))


def run_headlines(totals: RunTotals, environment: Environment) -> list[Headline]:
    """Return a run's count of each status and, if it was timed, its overall figures."""
    label = units.counted(totals.statuses.total(), "case")
    if not environment.ran:
        return [(label, _NOT_RUN)]
    counts = [
        Content.assemble(cells.status(status), f" {totals.statuses[status]:,}")
        for status in STANDINGS
        if totals.statuses[status]
    ]
    cases = (label, Content("  ").join(counts or [plain("")]))
    if environment.simulated:
        return [cases, _NOT_TIMED]
    return [
        cases,
        ("calls x median", plain(units.duration(totals.time_us))),
        ("vs torch, geomean", cells.speed(totals.speed_against_torch)),
        (f"{ESTIMATE}in copies", plain(units.percent(totals.copy_share), COPY)),
    ]


def case_headlines(case: CaseResult, environment: Environment) -> list[Headline]:
    """Return a case's main figures, which depend on whether it was timed, simulated or not run."""
    if not environment.ran:
        return [("launches", plain(f"{len(case.kernels):,}")), (environment.target, _NOT_RUN)]
    if case.simulated:
        error = ("relative error", plain(units.relative_error(case.error)))
        return [("status", cells.status(case.standing)), error, _NOT_TIMED]
    copies = case.copy_share if case.status == "ok" else None
    return [
        ("status", cells.status(case.standing)),
        ("median", plain(units.duration(case.median_us))),
        ("vs torch", cells.speed(case.speed_against())),
        (f"{ESTIMATE}GFLOP/s", plain(units.figure(case.gflops))),
        (f"{ESTIMATE}GB/s", plain(units.figure(case.gbps))),
        ("in copies", plain(units.percent(copies), COPY)),
    ]


def kernel_headlines(kernel: KernelRow, simulated: bool, ran: bool) -> list[Headline]:
    """Return a kernel's main figures: its times, its simulator counters or its occupancy."""
    kind = ("kind", plain(kernel.kind, COPY if kernel.is_copy else ""))
    if not ran:
        occupancy = kernel.result.occupancy
        fraction, limit = (occupancy.fraction, occupancy.limit) if occupancy else (None, None)
        full = ("occupancy", plain(units.percent(fraction))), ("limited by", plain(limit))
        return [kind, ("grid", plain(grid_of(kernel.dispatch))), *full, ("times", _NOT_RUN)]
    if simulated:
        counters = kernel.result.counters or Counters()
        sectors, banks = plain(counters.on_sectors), plain(counters.on_banks)
        return [kind, ("global memory", sectors), ("shared memory", banks), _NOT_TIMED]
    roof_label = f"of {kernel.roof.name} roof" if kernel.roof else "roofline"
    return [
        kind,
        ("median", plain(units.duration(kernel.median_us))),
        ("p90", plain(units.duration(kernel.p90_us))),
        ("share of case", plain(units.percent(kernel.share))),
        (roof_label, plain(units.percent(kernel.result.roofline))),
        (f"{ESTIMATE}GFLOP/s", plain(units.figure(kernel.gflops))),
        (f"{ESTIMATE}GB/s", plain(units.figure(kernel.gbps))),
    ]


def kernel_facts(kernel: KernelRow, assembly: str | None = None) -> list[Fact]:
    """Return a kernel's name, origin in the model, verdict and schedule."""
    dispatch, finding = kernel.dispatch, finding_for(kernel.result, assembly)
    module_class = kernel.module_class and f"({kernel.module_class})"
    module = (dispatch.module, module_class, kernel.result.phase)
    line = (dispatch.source, kernel.glossary.lines.get(dispatch.source or ""))
    return [
        ("name", dispatch.name),
        ("module", " ".join(filter(None, module))),
        ("source", "  ".join(filter(None, line))),
        ("verdict", finding and f"{finding.verdict.capitalize()}. {finding.advice}"),
        ("schedule", dispatch.schedule and f"{dispatch.schedule} ({dispatch.tuning})"),
    ]


def counter_facts(counters: Counters | None) -> list[Fact]:
    """Return the simulator's counts of a launch's memory accesses and instructions."""
    if not counters:
        return [("launches", "none: the driver does this copy or fill itself")]
    asked = units.size(counters.global_bytes)
    sectors = f"{asked} asked for, in {units.counted(counters.global_sectors, 'sector')}"
    wavefronts = units.counted(counters.shared_wavefronts, "wavefront")
    banks = f"{wavefronts}, {counters.bank_conflicts:,} of them avoidable"
    return [
        ("global memory", counters.on_sectors and f"{counters.on_sectors}: {sectors}"),
        ("shared memory", counters.on_banks and f"{counters.on_banks}: {banks}"),
        ("executed", counters.on_instructions),
    ]


def roof_facts(kernel: KernelRow, roof: Roof) -> list[Fact]:
    """Return a kernel's least compute time and least memory time, beside its measured time."""
    operations = f"{roof.flops:,} operations at {units.figure(roof.peak_gflops)} GFLOP/s"
    operations += ", on the matrix units" * roof.matrix
    traffic = f"{units.size(roof.bytes)} at {units.figure(roof.gbps)} GB/s"
    return [
        ("compute", f"{units.duration(roof.flops / roof.peak_gflops / 1e3)} for {operations}"),
        ("memory", f"{units.duration(roof.bytes / roof.gbps / 1e3)} for {traffic}"),
        ("measured", ", ".join(filter(None, (units.duration(kernel.median_us), kernel.verdict)))),
    ]


def resource_facts(kernel: KernelRow) -> list[Fact]:
    """Return the resources that the compiler reports for a kernel, with grid and occupancy."""
    resources = kernel.dispatch.resources.items()
    facts: list[Fact] = [(name.replace("_", " "), f"{amount:,}") for name, amount in resources]
    if facts:
        facts.append(("grid", grid_of(kernel.dispatch)))
    if occupancy := kernel.result.occupancy:
        limit = f", limited by {occupancy.limit}" * bool(occupancy.limit)
        facts.append(("occupancy", units.percent(occupancy.fraction) + limit))
    return facts


def noise_warning(case: CaseResult) -> str | None:
    """Return a warning if a case's times vary too much to be trusted."""
    spread = units.percent(case.widest_spread)
    return f"times spread by {spread}, so the machine was busy" if case.is_noisy else None


def case_facts(case: CaseResult) -> list[Fact]:
    """Return a case's name, command, error and set-up times, and any remarks on it."""
    seconds = case.compile_seconds
    precision = "f32 GEMMs may use TF32" if case.tf32 else None
    occasional = [("reason", case.reason), ("device", case.device), ("precision", precision)]
    occasional.append(("warning", noise_warning(case)))
    return [
        ("name", case.name),
        *(fact for fact in occasional if fact[1]),
        *[("sizes", case.ranges)] * bool(case.sizes),
        ("command", " ".join(case.command or ())),
        ("relative error", units.relative_error(case.error)),
        ("compile or load", units.duration(None if seconds is None else seconds * 1e6)),
        *([] if case.simulated else [("transfers", units.duration(case.transfer_us))]),
    ]


def digest_facts(case: CaseResult, advice: Sequence[Advice]) -> list[Fact]:
    """Return what to try on a case, and for a model its costliest kernels and classes."""
    facts: list[Fact] = [(f"saves {ESTIMATE}{units.duration(a.saves_us)}", a.text) for a in advice]
    if not (len(case.kernels) > FEW_LAUNCHES and case.median_us and (whole := case.kernels_us)):
        return facts

    def listed(by: By, top: int) -> str:
        return ", ".join(
            f"{each.name} x{len(each.launches)} {units.percent(each.microseconds / whole)}"
            for each in groups_of(case, by)[:top]
        )

    return [*facts, ("classes", listed("class", 4)), ("kernels", listed("kernel", 3))]


def memory_facts(case: CaseResult) -> list[Fact]:
    """Return the sizes in a case's memory plan, and how much the reuse of buffers saves."""
    arena, apart = case.arena_bytes, case.intermediate_bytes
    saved = 1 - arena / apart if arena is not None and apart else None
    return [
        ("arguments and results", units.size(case.bytes)),
        ("arena", units.size(arena)),
        ("intermediates, unshared", units.size(apart)),
        ("saved by sharing", units.percent(saved)),
    ]


def signature_facts(case: CaseResult) -> list[Fact]:
    """Return the fields of a case's signature, with layouts in letters."""
    return [
        (name.replace("_", " "), lettered(str(value)) if name.endswith("layout") else str(value))
        for name, value in (case.signature or {}).items()
    ]


def environment_facts(environment: Environment) -> list[Fact]:
    """Return the device, versions and settings of a run."""
    return [
        ("device", environment.device),
        ("target", environment.target),
        ("threads", str(environment.threads)),
        ("started", environment.started),
        *environment.versions.items(),
        ("timing", environment.timing_method),
        ("options", " ".join(environment.options)),
        ("compiler flags", "\n".join(environment.flags)),
    ]
