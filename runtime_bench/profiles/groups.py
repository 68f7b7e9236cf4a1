"""Adds up a case's launches by kernel, module, class or kind."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from stridewise.runtime_bench.profiles.results import ON_THE_HOST, CaseResult, KernelResult

By = Literal["kernel", "module", "class", "kind"]
# A case with more launches is shown by its groups, and not only as a list.
FEW_LAUNCHES = 8


def _class_of(case: CaseResult, kernel: KernelResult) -> str:
    known = case.glossary.classes.get(kernel.dispatch.module or "")
    return known if known and kernel.kind != "host" else kernel.op


_NAMES: dict[By, Callable[[CaseResult, KernelResult], str]] = {
    "kernel": lambda _, k: k.dispatch.name,
    "module": lambda _, k: k.dispatch.module or (ON_THE_HOST if k.kind == "host" else "no module"),
    "class": _class_of,
    "kind": lambda _, k: k.kind,
}


class Subtotal(NamedTuple):
    """Launches that count together."""

    name: str
    launches: Sequence[KernelResult]

    @property
    def microseconds(self) -> float:
        """The sum of the launches' medians."""
        return sum(each.median_us or 0 for each in self.launches)

    @property
    def roofline(self) -> float | None:
        """The least time that the ceilings allow, over the time taken, if all have a roof."""
        if not self.microseconds or not all(each.roof for each in self.launches):
            return None
        return sum(each.roof.least_us for each in self.launches if each.roof) / self.microseconds


def groups_of(case: CaseResult, by: By) -> list[Subtotal]:
    """Return a case's groups, the costliest first, or if it has no times the largest."""
    launches = defaultdict[str, list[KernelResult]](list)
    for kernel in case.kernels:
        launches[_NAMES[by](case, kernel)].append(kernel)
    groups = map(Subtotal._make, launches.items())
    return sorted(groups, key=lambda each: (each.microseconds, len(each.launches)), reverse=True)
