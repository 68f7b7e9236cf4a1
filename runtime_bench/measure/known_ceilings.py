"""Caches a device's roofline ceilings on disk, so that it is probed only once."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stridewise.core.serialization import from_json, to_json
from stridewise.core.targets import Target
from stridewise.errors import StridewiseError
from stridewise.files import replacing
from stridewise.passes.cache import cache_folder
from stridewise.passes.compiler.presence import has_compiler
from stridewise.runtime_bench.devices.drivers import absent_cpu_features
from stridewise.runtime_bench.devices.registry import device_for, find_target
from stridewise.runtime_bench.measure.probes import measure_ceilings
from stridewise.runtime_bench.profiles.ceilings import Ceilings


def known_ceilings(
    target: Target, device: str | None, tell: Callable[[str], None]
) -> Ceilings | None:
    """Return the device's cached ceilings, probing it first if there are none.

    Returns None if it cannot be probed reliably. A run then goes on without ceilings.
    """
    if (found := device_for(target, device)).simulated:
        return None
    name, threads = found.name_for(target), found.threads()
    with suppress(OSError, ValueError, TypeError):
        kept = from_json(Ceilings, json.loads(_path(name, target.backend, threads).read_bytes()))
        if not kept.doubt:
            return kept
    if os.environ.get("STRIDEWISE_PROBE") == "0" or not has_compiler():
        return None
    from stridewise.passes.compiler.standalone import compile_probes

    tell(f"Probing {name}, this once.")
    try:
        # The ceilings are the device's, even if the binaries to be run are for a plainer one.
        own = find_target(target.backend, device)
        ceilings = measure_ceilings(compile_probes(own), None if threads else device)
    except StridewiseError as error:
        tell(f"There will be no roofline, since the probes failed: {error}")
        return None
    remember(ceilings, tell)
    return None if ceilings.doubt else ceilings


def remember(ceilings: Ceilings, tell: Callable[[str], None]) -> None:
    """Write `ceilings` to the cache, or warn if they were measured on a busy machine."""
    if ceilings.doubt:
        tell(
            f"warning: the probe is not kept, since {ceilings.doubt}. The machine seems busy, and "
            "there is no roofline until it is probed when quiet."
        )
        return
    path = _path(ceilings.device, ceilings.target.partition(":")[0], ceilings.threads)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps(to_json(ceilings)))
    except OSError as error:
        tell(f"cannot write to the cache in {path.parent}: {error.strerror}")


def _path(device: str, backend: str, threads: int | None) -> Path:
    # Virtual machines of several generations may share one name.
    features = sorted(absent_cpu_features()) if threads else []
    digest = hashlib.sha256(json.dumps([device, backend, threads, features]).encode()).hexdigest()
    return cache_folder() / "probes" / f"{digest[:16]}.json"
