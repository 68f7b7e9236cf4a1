"""One light row for each case, so that a long profile can be listed without its samples."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stridewise.runtime_bench.profiles.results import DIRECT, CaseResult, Status, standing_of


# A tuple, because a dashboard builds tens of thousands of these before its first paint.
class CaseSummary(NamedTuple):
    """The main figures of a case, as one row of a profile's `cases` table.

    `revision` rises with each case that is written, so that a reader can ask for what is new.
    """

    revision: int
    key: str
    name: str
    op: str
    status: Status
    reason: str | None
    # How often the workload holds this case. Tuples already have a `count`.
    calls: int
    error: float | None
    median_us: float | None
    p90_us: float | None
    gflops: float | None
    gbps: float | None
    speed_against_torch: float | None
    copy_share: float | None
    shapes: str
    layouts: str
    device: str | None
    roofline: float | None

    @property
    def standing(self) -> str:
        """The status as users see it, which tells "unverified" apart from "ok"."""
        return standing_of(self.status, self.error)


def summarize(case: CaseResult, revision: int = 0) -> CaseSummary:
    """Reduce a case's full result to its summary row."""
    signature = case.signature or {}
    return CaseSummary(
        revision=revision,
        key=case.key,
        name=case.name,
        op=case.op,
        status=case.status,
        reason=case.reason,
        calls=case.count,
        error=case.error,
        median_us=case.median_us,
        p90_us=None if case.median_us is None else case.timings[DIRECT].percentile_us(90),
        gflops=case.gflops,
        gbps=case.gbps,
        speed_against_torch=case.speed_against(),
        copy_share=case.copy_share,
        shapes=" ".join("x".join(map(str, shape)) for shape in _fields(signature, "shape")),
        layouts=" ".join(map(str, _fields(signature, "layout"))),
        device=case.device,
        roofline=case.roofline,
    )


def _fields(signature: Mapping[str, Any], suffix: str) -> list[Any]:
    return [value for name, value in signature.items() if name.endswith(suffix) and value]
