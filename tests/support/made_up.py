"""Made-up results, for tests that need no device."""

from dataclasses import replace

from stridewise.core.artifact import Dispatch, Listing, Stage
from stridewise.core.dtypes import F32
from stridewise.core.spec import TensorSpec
from stridewise.runtime_bench.profiles.ceilings import Ceilings, Point
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.results import (
    CaseCode,
    CaseResult,
    Environment,
    KernelResult,
    Timing,
)

ENVIRONMENT = Environment(
    device="Example CPU",
    target="cpu:znver3",
    threads=2,
    versions={"stridewise": "0.1.0", "iree": "3.14.0", "torch": "2.11.0", "python": "3.11.7"},
    flags=("--iree-opt-level=O2",),
    timing_method="wall clock, in alternating rounds",
    started="2026-01-01T00:00:00+00:00",
    options=("--target", "cpu"),
)
CEILINGS = Ceilings(
    device="Example CPU",
    target="cpu:znver3",
    threads=2,
    measured="2026-01-01T00:00:00+00:00",
    peak_gflops=200,
    dram_gbps=30,
    copy_gbps=30,
    shared_gbps=None,
    launch_us=12,
    cache_bytes=(2**15, 2**19),
    cache_line_bytes=64,
    read_gbps=(Point(2**16, 400), Point(2**20, 200), Point(2**24, 100), Point(2**28, 25)),
    latency_ns=(),
    stride_ns=(),
)
CODE = CaseCode(
    (Stage("exported", "module {}"), Stage("fold-pad", "module {}")),
    {"conv_0123abcd": Listing("func.func @conv()", "vfmadd231ps"), "fill": Listing()},
)
HOSTILE_NAME = "=1+1 [bold]x[/bold] :smile: \x1b[2J\x9b\u202e\nend"


def timing(median: float, rounds: int = 5) -> Timing:
    return Timing(((median * 0.99, median, median * 1.01),) * rounds)


def kernel(name: str, median: float | None, kind="compute", **facts) -> KernelResult:
    return KernelResult(Dispatch(name, kind, **facts), None if median is None else timing(median))


def case(key: str = "a", ours: float = 100.0, torch: float | None = 200.0, **fields) -> CaseResult:
    weights = TensorSpec("w", (128, 64, 3, 3), F32, (0, 2, 3, 1))
    usual = CaseResult(
        key=key,
        name=f"conv {key}",
        op="conv",
        status="ok",
        command=("conv", "-n", "4"),
        signature={"input_shape": [4, 64, 56, 56], "input_layout": "NHWC", "groups": 1},
        error=2e-7,
        flops=5_000_000,
        bytes=400_000,
        timings={"direct": timing(ours)} | ({"eager": timing(torch)} if torch else {}),
        kernels=(
            kernel("pack_w_89abcdef", ours / 4, "copy", operands=(weights,)),
            kernel("conv_0123abcd", ours * 3 / 4, source="net.py:7", schedule="4x3", tuned=True),
        ),
    )
    return replace(usual, **fields)


def simulated(key: str = "a", **counts) -> CaseResult:
    counters = replace(Counters(9216, 512, 4096, 256, 200, 100), **counts)
    conv = replace(kernel("conv_0123abcd", None, schedule="4x3"), counters=counters)
    return case(key, timings={}, kernels=(conv, kernel("fill", None, "copy")), simulated=True)


def failed(key: str, reason: str = "the compiler crashed") -> CaseResult:
    return CaseResult(key, f"conv {key}", "conv", "failed", reason)
