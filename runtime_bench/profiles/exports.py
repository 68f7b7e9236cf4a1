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
from stridewise.runtime_bench.profiles.advice import advice_for
from stridewise.runtime_bench.profiles.counters import Counters
from stridewise.runtime_bench.profiles.findings import finding_for
from stridewise.runtime_bench.profiles.memory import alive_at_the_peak
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseResult, KernelResult, Timing, timeline_of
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

_TRACE_TITLE = "stridewise: one recorded call of each case, or else its medians end to end"
_CASE_TRACK, _KERNEL_TRACK, _HOST_TRACK = 1, 2, 3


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
        ("thread_name", _HOST_TRACK, "host"),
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
        recording = timeline_of(case)
        length = round(recording.length_us * 1000)
        facts = _case_facts(case) | {"recorded": bool(case.recording)}
        events.append(_slice(_CASE_TRACK, case.op, case_start, length, facts))

        def place(start: float, us: float, origin: int = case_start) -> tuple[int, int]:
            return origin + round(start * 1000), round((start + us) * 1000) - round(start * 1000)

        for span in recording.spans:
            facts = _kernel_facts(case, case.kernels[span.row])
            where = place(span.start_us, span.length_us)
            events.append(_slice(_KERNEL_TRACK, facts["kind"], *where, facts))
            length = max(length, sum(where) - case_start)
        for gap in recording.gaps if case.recording else ():
            events.append(_slice(_HOST_TRACK, "host", *place(*gap), {"name": "host"}))
        case_start += length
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
        "advice": [
            {"text": each.text, "saves_us": each.saves_us, "kernels": list(each.kernels)}
            for each in advice_for(case)
        ],
        "alive_at_peak": to_json(alive_at_the_peak(case.lifetimes)),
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
        "kind": "host" if kernel.runs_in == "host" else kernel.dispatch.kind,
        "noisy": case.is_disturbed(kernel),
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
