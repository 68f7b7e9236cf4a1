"""Presents compiled programs as a profile with no times, to show what is known without a device."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stridewise.core.artifact import Manifest
from stridewise.formats.bundle import read_index, read_manifests, unique_names
from stridewise.runtime_bench.profiles import results
from stridewise.runtime_bench.profiles.occupancy import occupancy_of
from stridewise.runtime_bench.profiles.profile import Profile
from stridewise.runtime_bench.profiles.results import CaseResult, Environment, KernelResult


def profile_of_bundle(path: Path) -> Profile:
    """Return an untimed profile of the programs in a bundle, with their call counts."""
    entries, profile = read_index(path), unrun_profile(read_manifests(path))
    cases = [replace(case, count=entry.count) for case, entry in zip(profile.cases, entries)]
    return replace(profile, cases=cases)


def unrun_profile(manifests: Sequence[Manifest]) -> Profile:
    """Return an untimed profile with a case for each manifest."""
    first, names = manifests[0], unique_names([manifest.name for manifest in manifests])
    environment = Environment(
        device="none",
        target=first.target.name,
        threads=0,
        versions={"iree": first.iree_version},
        flags=first.flags,
        timing_method="not timed",
        started="",
        ran=False,
    )
    code = {name: results.code_of(each) for name, each in zip(names, manifests)}
    return Profile(environment, list(map(_case, names, manifests)), code)


def _case(name: str, manifest: Manifest) -> CaseResult:
    return replace(
        results.describe_compiled(manifest),
        key=name,
        name=name,
        status="skipped",
        reason="compiled, not run",
        kernels=tuple(
            KernelResult(each, occupancy=occupancy_of(each, manifest.target))
            for each in manifest.dispatches
        ),
    )
