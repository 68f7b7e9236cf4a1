"""The labelled facts about a kernel, a case and a run."""

from textual.content import Content

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.ceilings import Roof
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.results import CaseResult, Environment
from stridewise.tui import cells
from stridewise.tui.cells import ESTIMATE, plain
from stridewise.tui.open_profile import Totals
from stridewise.tui.tables.kernels import KernelRow
from stridewise.tui.themes import COPY
from stridewise.tui.widgets.facts import Fact
from stridewise.tui.widgets.headlines import Headline

COUNTERS = "Counters, from the simulator"
_NOT_TIMED = ("simulated", plain("not timed"))


def run_headlines(totals: Totals, simulated: bool) -> list[Headline]:
    counts = [
        Content.assemble(cells.status(status), f" {totals.statuses[status]:,}")
        for status in ("ok", "wrong", "failed", "skipped")
        if totals.statuses[status]
    ]
    cases = (
        units.counted(totals.statuses.total(), "case"),
        Content("  ").join(counts or [plain("")]),
    )
    if simulated:
        return [cases, _NOT_TIMED]
    return [
        cases,
        ("calls x median", plain(units.duration(totals.time_us))),
        ("vs torch, geomean", cells.speed(totals.speed_against_torch)),
        (f"{ESTIMATE}in copies", plain(units.percent(totals.copy_share), COPY)),
    ]


def case_headlines(case: CaseResult) -> list[Headline]:
    if case.simulated:
        error = ("relative error", plain(units.relative_error(case.error)))
        return [("status", cells.status(case.status)), error, _NOT_TIMED]
    copies = case.copy_share if case.status == "ok" else None
    return [
        ("status", cells.status(case.status)),
        ("median", plain(units.duration(case.median_us))),
        ("vs torch", cells.speed(case.speed_against())),
        (f"{ESTIMATE}GFLOP/s", plain(units.figure(case.gflops))),
        (f"{ESTIMATE}GB/s", plain(units.figure(case.gbps))),
        ("in copies", plain(units.percent(copies), COPY)),
    ]


def kernel_headlines(kernel: KernelRow, simulated: bool) -> list[Headline]:
    kind = ("kind", plain(kernel.dispatch.kind, COPY if kernel.is_copy else ""))
    if simulated:
        counters = kernel.counters or Counters()
        sectors, banks = plain(counters.on_sectors), plain(counters.on_banks)
        return [kind, ("global memory", sectors), ("shared memory", banks), _NOT_TIMED]
    return [
        kind,
        ("median", plain(units.duration(kernel.median_us))),
        ("p90", plain(units.duration(kernel.p90_us))),
        ("share of case", plain(units.percent(kernel.share))),
        (
            f"of {kernel.bound} roof" if kernel.bound else "roofline",
            plain(units.percent(kernel.roofline)),
        ),
        (f"{ESTIMATE}GFLOP/s", plain(units.figure(kernel.gflops))),
        (f"{ESTIMATE}GB/s", plain(units.figure(kernel.gbps))),
    ]


def kernel_facts(kernel: KernelRow) -> list[Fact]:
    dispatch = kernel.dispatch
    return [
        ("name", dispatch.name),
        ("module", dispatch.module),
        ("source", dispatch.source),
        ("schedule", dispatch.schedule and f"{dispatch.schedule} ({dispatch.tuning})"),
    ]


def counter_facts(counters: Counters | None) -> list[Fact]:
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
    operations = f"{roof.flops:,} operations at {units.figure(roof.peak_gflops)} GFLOP/s"
    moves = f"{units.size(roof.bytes)} at {units.figure(roof.gbps)} GB/s"
    return [
        ("compute", f"{units.duration(roof.flops / roof.peak_gflops / 1e3)} for {operations}"),
        ("memory", f"{units.duration(roof.bytes / roof.gbps / 1e3)} for {moves}"),
        ("measured", f"{units.duration(kernel.median_us)}, bound by {roof.bound}"),
    ]


def resource_facts(kernel: KernelRow) -> list[Fact]:
    resources = kernel.dispatch.resources.items()
    return [(name.replace("_", " "), f"{amount:,}") for name, amount in resources]


def case_facts(case: CaseResult) -> list[Fact]:
    seconds = case.compile_seconds
    precision = "f32 products may use TF32" if case.tf32 else None
    occasional = [("reason", case.reason), ("device", case.device), ("precision", precision)]
    return [
        ("name", case.name),
        *(fact for fact in occasional if fact[1]),
        *[("sizes", case.ranges)] * bool(case.sizes),
        ("command", " ".join(case.command or ())),
        ("relative error", units.relative_error(case.error)),
        ("compile or load", units.duration(None if seconds is None else seconds * 1e6)),
        *([] if case.simulated else [("transfers", units.duration(case.transfer_us))]),
    ]


def memory_facts(case: CaseResult) -> list[Fact]:
    arena, apart = case.arena_bytes, case.intermediate_bytes
    saved = 1 - arena / apart if arena is not None and apart else None
    return [
        ("arguments and results", units.size(case.bytes)),
        ("arena", units.size(arena)),
        ("intermediates, unshared", units.size(apart)),
        ("saved by sharing", units.percent(saved)),
    ]


def signature_facts(case: CaseResult) -> list[Fact]:
    return [(name.replace("_", " "), str(value)) for name, value in (case.signature or {}).items()]


def environment_facts(environment: Environment) -> list[Fact]:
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
