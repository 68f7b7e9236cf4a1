"""Merges the outcomes of lines into a workload."""

from collections.abc import Sequence

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.workloads import limits
from stridewise.runtime_bench.workloads.outcome import Found, Outcome, Unimplemented
from stridewise.runtime_bench.workloads.workload import Case, LineKind, Skipped, Workload

# A line with several commands counts as the last of these that applies.
_PRECEDENCE: tuple[LineKind, ...] = ("other", "skipped", "duplicate", "case", "error")


class Collector:
    def __init__(self, source: str) -> None:
        self.source = source
        self.workload = Workload()
        self._cases: dict[Signature, Case] = {}
        self._skipped: dict[tuple[str, str], Skipped] = {}
        self._warned: set[str] = set()

    def add(self, line: int | None, outcomes: Sequence[Outcome]) -> None:
        """Accounts for one line, which holds no command if `outcomes` is empty."""
        kinds = [self._add(line, outcome) for outcome in outcomes]
        self.workload.lines[max(kinds, key=_PRECEDENCE.index) if kinds else "other"] += 1

    def warn(self, line: int | None, message: str) -> None:
        """Keeps each message once, with the first line that it applies to."""
        if message not in self._warned:
            self._warned.add(message)
            self.workload.warnings.append(f"{self._origin(line)}: {message}")

    def _origin(self, line: int | None) -> str:
        return self.source if line is None else f"{self.source}:{line}"

    def _add(self, line: int | None, outcome: Outcome) -> LineKind:
        if isinstance(outcome, Found):
            return self._add_cases(line, outcome)
        if isinstance(outcome, Unimplemented):
            key = (outcome.op, outcome.reason)
            if key not in self._skipped:
                self._skipped[key] = Skipped(*key, self._origin(line), count=0)
                self.workload.skipped.append(self._skipped[key])
            self._skipped[key].count += outcome.repeats
            return "skipped"
        errors = self.workload.errors
        errors.append(f"{self._origin(line)}: {outcome.cause}")
        if len(errors) > limits.MAX_ERRORS:
            raise InvalidValueError(
                f"more than {limits.MAX_ERRORS:,} lines are unreadable; the first is {errors[0]}"
            )
        return "error"

    def _add_cases(self, line: int | None, found: Found) -> LineKind:
        kind: LineKind = "duplicate"
        for signature in found.signatures:
            if case := self._cases.get(signature):
                case.count += found.repeats
                case.label = case.label or found.label
                continue
            if len(self._cases) >= limits.MAX_CASES:
                raise InvalidValueError(
                    f"{self._origin(line)}: more than the limit of {limits.MAX_CASES:,} "
                    "distinct cases; split the file"
                )
            self._cases[signature] = Case(signature, self._origin(line), found.repeats, found.label)
            self.workload.cases.append(self._cases[signature])
            kind = "case"
        for warning in found.warnings:
            self.warn(line, warning)
        return kind
