"""Exports a profile as JSON, CSV or a Chrome trace.

What was not measured is null or empty, never 0.
"""

import csv
import io
import json
import math
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from stridewise.core.serialization import to_json
from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.findings import finding_for
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseResult, KernelResult, Timing
from stridewise.runtime_bench.profiles.summary import summarize
from stridewise.text import printable

CASE_COLUMNS = (
    *("name", "op", "status", "count", "median_us", "p90_us", "spread", "gflops", "gbps", "error"),
    *("speed_against_torch", "copy_share", "transfer_us", "compile_seconds", "shapes", "layouts"),
    *("device", "reason", "key", "roofline", "simulated", "tf32"),
    *("recorded_us", "recorded_on", "saved_us", "verified", "noisy"),
)
_COUNTERS = tuple(field.name for field in fields(Counters))
KERNEL_COLUMNS = (
    *("case", "status", "name", "kind", "median_us", "p90_us", "share", "flops", "bytes"),
    *("tuned", "schedule", "module", "source", "key", "roofline", "bound"),
    *_COUNTERS,
    *("module_class", "phase", "runs_in", "verdict"),
)

_TRACE_TITLE = "stridewise: laid out from medians, not a recorded timeline"
_CASE_TRACK, _KERNEL_TRACK = 1, 2


def as_json(profile: Profile) -> str:
    """Return a profile as a JSON document, with statistics in place of the raw samples."""
    document = {
        "environment": to_json(profile.environment),
        "extras": to_json(profile.extras),
        "cases": [_case_document(case) for case in profile.cases],
    }
    return json.dumps(_finite(document), indent=2)


def as_csv(profile: Profile, *, kernels: bool = False) -> str:
    """Return a profile as CSV, with a row for each case or for each kernel launch."""
    columns = KERNEL_COLUMNS if kernels else CASE_COLUMNS
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    for row in _kernel_rows(profile) if kernels else map(_case_facts, profile.cases):
        writer.writerow(_cell(row[column]) for column in columns)
    return text.getvalue()


def as_trace(profile: Profile) -> str:
    """Return a Chrome trace for Perfetto: the verified cases end to end, above their kernels."""
    if not profile.environment.ran:
        raise InvalidValueError("a bundle has no times to lay out: use --json or --csv")
    if profile.environment.simulated:
        raise InvalidValueError("a simulated run has no times to lay out: use --json or --csv")
    labels = [
        ("process_name", _CASE_TRACK, _TRACE_TITLE),
        ("thread_name", _CASE_TRACK, "cases"),
        ("thread_name", _KERNEL_TRACK, "kernels"),
    ]
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "tid": track, "name": label, "args": {"name": text}}
        for label, track, text in labels
    ]
    # Whole nanoseconds, since a viewer drops slices that overlap by a rounding error.
    case_start = 0
    for case in profile.cases:
        if case.median_us is None:
            continue
        case_length, kernel_start = round(case.median_us * 1000), case_start
        events.append(_slice(_CASE_TRACK, case.op, case_start, case_length, _case_facts(case)))
        for kernel in case.kernels:
            if kernel.median_us is not None:
                length, facts = round(kernel.median_us * 1000), _kernel_facts(case, kernel)
                events.append(_slice(_KERNEL_TRACK, facts["kind"], kernel_start, length, facts))
                kernel_start += length
        case_start = max(case_start + case_length, kernel_start)
    about = {"note": _TRACE_TITLE, "environment": to_json(profile.environment)}
    return json.dumps(_finite({"traceEvents": events, "otherData": about}))


def _slice(
    track: int, category: str, start_ns: int, length_ns: int, facts: dict[str, Any]
) -> dict[str, Any]:
    where = {"ph": "X", "pid": 1, "tid": track, "ts": start_ns / 1000, "dur": length_ns / 1000}
    return where | {"name": facts["name"], "cat": category, "args": facts}


def _case_document(case: CaseResult) -> dict[str, Any]:
    return _case_facts(case) | {
        "timings": {way: _timing_facts(timing) for way, timing in case.timings.items() if timing},
        "kernels": [_kernel_facts(case, kernel) for kernel in case.kernels],
    }


def _case_facts(case: CaseResult) -> dict[str, Any]:
    summary = summarize(case)
    return {
        "name": case.name,
        "key": case.key,
        "op": case.op,
        "status": case.status,
        "verified": case.standing == "ok",
        "noisy": case.is_noisy,
        "reason": case.reason,
        "count": case.count,
        "error": case.error,
        "median_us": case.median_us,
        "p90_us": summary.p90_us,
        "spread": case.spread,
        "gflops": case.gflops,
        "gbps": case.gbps,
        "speed_against_torch": summary.speed_against_torch,
        "copy_share": case.copy_share,
        "roofline": case.roofline,
        "transfer_us": case.transfer_us,
        "compile_seconds": case.compile_seconds,
        "flops": case.flops,
        "bytes": case.bytes,
        "arena_bytes": case.arena_bytes,
        "intermediate_bytes": case.intermediate_bytes,
        "shapes": summary.shapes,
        "layouts": summary.layouts,
        "device": case.device,
        "simulated": case.simulated,
        "tf32": case.tf32,
        "recorded_us": case.recorded and case.recorded.each_us,
        "recorded_on": case.recorded and case.recorded.device,
        "saved_us": case.saved_us,
        "sizes": to_json(case.sizes),
        "command": to_json(case.command),
        "signature": to_json(case.signature),
    }


def _kernel_facts(case: CaseResult, kernel: KernelResult) -> dict[str, Any]:
    dispatch: dict[str, Any] = to_json(kernel.dispatch)
    roof = {"roofline": kernel.roofline, "bound": kernel.roof.bound if kernel.roof else None}
    timing = _timing_facts(kernel.timing) | {"share": case.share_of(kernel)}
    verdict, advice = finding_for(kernel) or (None, None)
    return (dispatch | timing | roof) | {
        "module_class": case.glossary.classes.get(kernel.dispatch.module or ""),
        "source_text": case.glossary.lines.get(kernel.dispatch.source or ""),
        "phase": kernel.phase,
        "runs_in": kernel.runs_in,
        "verdict": verdict,
        "advice": advice,
        "occupancy": kernel.occupancy and kernel.occupancy.fraction,
        "occupancy_limit": kernel.occupancy and kernel.occupancy.limit,
        "counters": to_json(kernel.counters),
    }


def _timing_facts(timing: Timing | None) -> dict[str, float | None]:
    return {
        "median_us": timing.median_us if timing else None,
        "p90_us": timing.percentile_us(90) if timing else None,
        "spread": timing.spread if timing else None,
    }


def _kernel_rows(profile: Profile) -> Iterator[dict[str, Any]]:
    for case in profile.cases:
        owner = {"case": case.name, "status": case.status, "key": case.key}
        for kernel in case.kernels:
            facts = _kernel_facts(case, kernel)
            yield owner | facts | (facts["counters"] or dict.fromkeys(_COUNTERS))


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return _finite(value)
    text = printable(value)
    # A spreadsheet would run these as formulas, even within quotes.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _finite(value: Any) -> Any:
    """Replace each NaN and infinity in a document with None, because JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
