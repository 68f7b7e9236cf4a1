"""Formats a device's ceilings for the terminal, as a table and a bandwidth curve."""

from collections.abc import Iterator

from rich.text import Text

from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.ceilings import Ceilings
from stridewise.runtime_bench.profiles.grid import Row, grid_lines, paragraph

_BAR_WIDTH = 36


def ceiling_facts(ceilings: Ceilings) -> list[tuple[str, str]]:
    """Return a label and a formatted value for each ceiling."""
    caches = (f"L{n} {units.size(size)}" for n, size in enumerate(ceilings.cache_bytes, 1))
    shared = [ceilings.shared_gbps] if ceilings.shared_gbps else []
    matrix = [ceilings.matrix_gflops] if ceilings.matrix_gflops else []
    integer = [ceilings.integer_gops] if ceilings.integer_gops else []
    return [
        ("peak FMA rate, f32", f"{units.figure(ceilings.peak_gflops)} GFLOP/s"),
        *(("peak rate, int8", f"{units.figure(gops)} GOP/s") for gops in integer),
        *(("matrix units, f16", f"{units.figure(gflops)} GFLOP/s") for gflops in matrix),
        ("main memory", f"{units.figure(ceilings.dram_gbps)} GB/s"),
        ("copy, both ways", f"{units.figure(ceilings.copy_gbps)} GB/s"),
        *(("workgroup memory", f"{units.figure(gbps)} GB/s") for gbps in shared),
        ("launch latency", units.duration(ceilings.launch_us)),
        ("caches, implied", ", ".join(caches) or units.UNMEASURED),
        ("cache line, implied", units.size(ceilings.cache_line_bytes)),
    ]


def ceilings_lines(ceilings: Ceilings, width: int | None) -> Iterator[Text]:
    """Yield the lines that `probe` prints: the ceilings, then the curves by working set."""
    threads = f", {units.counted(ceilings.threads, 'thread')}" if ceilings.threads else ""
    yield from paragraph(f"{ceilings.device}, {ceilings.target}{threads}", width, "bold")
    yield Text()
    facts = [Row(label, tail=value) for label, value in ceiling_facts(ceilings)]
    yield from grid_lines(Row("ceiling", style="bold"), facts, width)
    yield Text()
    fastest = max(point.value for point in ceilings.read_gbps)
    reads = {point.bytes: point.value for point in ceilings.read_gbps}
    latencies = {point.bytes: point.value for point in ceilings.latency_ns}
    rows = [
        Row(
            units.size(size),
            (units.figure(latencies.get(size)), units.figure(reads.get(size))),
            "#" * round(_BAR_WIDTH * reads.get(size, 0) / fastest),
        )
        for size in sorted({*reads, *latencies})
    ]
    header = Row("working set", ("latency, ns", "read GB/s"), style="bold")
    yield from grid_lines(header, rows, width)
