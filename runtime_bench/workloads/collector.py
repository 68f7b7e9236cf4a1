"""Merges the outcomes of lines into a workload."""

from collections.abc import Iterable

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.workloads import limits
from stridewise.runtime_bench.workloads.outcome import Found, Outcome, Unimplemented
from stridewise.runtime_bench.workloads.workload import Case, LineKind, Skipped, Workload

# A line with several commands counts as the highest of these that applies.
_PRECEDENCE = {"other": 0, "skipped": 1, "duplicate": 2, "case": 3, "error": 4}
_MAX_REMEMBERED = 2**15


class Collector:
    """A builder of a `Workload`, which merges repeated cases and counts each kind of line."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.workload = Workload()
        self._cases: dict[Signature, Case] = {}
        self._skipped: dict[tuple[str, str], Skipped] = {}
        self._warned: set[str] = set()
        # Parsers return the same object for a repeated line, and its id is far cheaper to look up
        # than its signatures. Holding the object keeps the id from being reused.
        self._repeated: dict[int, tuple[Found, list[Case]]] = {}

    def add(self, line: int | None, outcomes: Iterable[Outcome]) -> None:
        """Add the outcomes of one line, which holds no command if `outcomes` is empty."""
        kind: LineKind = "other"
        for outcome in outcomes:
            added = self._add(line, outcome)
            kind = added if _PRECEDENCE[added] > _PRECEDENCE[kind] else kind
        self.workload.lines[kind] += 1

    def warn(self, line: int | None, message: str, once: bool = True) -> None:
        """Add a warning. With `once`, it is kept only for the first line that it applies to."""
        if not once or message not in self._warned:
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
        if known := self._repeated.get(id(found)):
            for repeated in known[1]:
                repeated.add(found.repeats, found.recorded)
            return "duplicate"
        kind: LineKind = "duplicate"
        for signature in found.signatures:
            if case := self._cases.get(signature):
                case.add(found.repeats, found.recorded)
                case.label = case.label or found.label
                continue
            limits.check_case_count(len(self._cases), origin := self._origin(line))
            case = Case(signature, origin, found.repeats, found.label, found.recorded)
            self._cases[signature] = case
            self.workload.cases.append(case)
            kind = "case"
        for warning in found.warnings:
            self.warn(line, warning)
        if kind == "duplicate" and len(self._repeated) < _MAX_REMEMBERED:
            self._repeated[id(found)] = (found, [self._cases[s] for s in found.signatures])
        return kind
