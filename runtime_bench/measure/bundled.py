"""Turns the cases of a bundle into jobs. The compiler is imported only to rebuild one."""

import shlex
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stridewise.core.artifact import Artifact, Options
from stridewise.core.targets import Target
from stridewise.errors import FileFormatError, InvalidValueError
from stridewise.formats import bundle
from stridewise.formats.upgrades import refusal, target_to_rebuild
from stridewise.passes.compiler.presence import has_compiler, require_compiler
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.targets.cuda.targets import cuda_target
from stridewise.runtime_bench.devices.registry import device_at, find_target, present_gpu
from stridewise.runtime_bench.devices.session import check_release
from stridewise.runtime_bench.measure.jobs import Batch, Job
from stridewise.runtime_bench.runtime.precision import keeping_tf32, on_target

if TYPE_CHECKING:
    from stridewise.formats.bundle import Entry
    from stridewise.passes.frontend.program import Program


def bundle_batch(path: Path, target_name: str | None = None, device: str | None = None) -> Batch:
    """Return jobs that run a bundle's binaries, or rebuild them if `target_name` is not theirs."""
    entries = bundle.read_index(path)
    stored = entries[0].target
    build: Callable[..., Artifact]
    if (target_name or "auto").lower() in ("auto", stored, stored.partition(":")[0]):
        check_release(str(path), entries[0].iree_version)
        manifest = bundle.read_artifact(path, 0).manifest
        target = target_to_rebuild(manifest.target, cuda_target)
        flags, build = list(manifest.flags), partial(_stored, device)
    else:
        require_compiler(f"{path} is for {stored}, and rebuilding it")
        from stridewise.passes.targets.registry import backend_for

        target = find_target(target_name or stored, device)
        flags, build = backend_for(target).flags(), _rebuilt
    jobs = [
        Job(
            signature_from_json(entry.signature) if entry.signature else None,
            partial(build, path, number, entry, target),
            entry.count,
            entry.label,
            entry.name,
        )
        for number, entry in enumerate(entries)
    ]
    return Batch(jobs, target, flags)


def stored_program(path: Path, number: int, entry: "Entry") -> "Program | Signature":
    """Return what a bundle's entry can be compiled from again: its IR, or else its signature."""
    require_compiler()
    signature = signature_from_json(entry.signature) if entry.signature else None
    if signature and (entry.stripped or not signature.has_portable_ir):
        return signature
    if entry.stripped:
        raise InvalidValueError(
            f"{path} was stripped of its IR, so it cannot be rebuilt: compile the model again"
        )
    from stridewise.passes.frontend.program import Program
    from stridewise.passes.ir.modules import parse_module

    return Program.from_module(
        entry.name,
        entry.interface,
        parse_module(bundle.read_source(path, number), entry.name),
        signature=entry.signature,
        reference=bundle.read_reference(path, number),
        weights=bundle.read_weights(path, number),
    )


def stored_options(path: Path, number: int) -> Options:
    """Return the options that an entry was compiled with.

    If its manifest cannot be read, these are the defaults, since rebuilding needs no manifest.
    """
    try:
        return bundle.read_artifact(path, number).manifest.options
    except FileFormatError:
        return Options()


def sound_artifact(path: Path, number: int, entry: "Entry", device: str | None) -> Artifact:
    """Return an entry's artifact, rebuilt with a warning if it holds a kernel known to be wrong."""
    artifact = bundle.read_artifact(path, number)
    manifest = artifact.manifest
    if not (fault := manifest.fault):
        return artifact
    quoted = shlex.quote(str(path))
    if not has_compiler():
        raise refusal(str(path), fault, quoted)
    warnings.warn(
        f"{path} holds {fault}, so it is rebuilt now. To do that for good: "
        f"stridewise compile {quoted} --output NEW.swb",
        stacklevel=3,
    )
    # The old PTX ran on any GPU from sm_80 on, but a new binary for the same target may not.
    simulated = device and device_at(device).simulated
    present = None if simulated else present_gpu(manifest.target.backend, device)
    target = present or find_target(manifest.target.name, device)
    return _rebuilt(path, number, entry, target, manifest.options)


def _stored(
    device: str | None, path: Path, number: int, entry: "Entry", target: Target, options: Options
) -> Artifact:
    """Return an entry's artifact, or a rebuilt one if it does not honour `options`."""
    artifact = sound_artifact(path, number, entry, device)
    earlier = artifact.manifest.options
    transforms = any("winograd" in (each.schedule or "") for each in artifact.manifest.dispatches)
    lacks_tf32 = keeping_tf32(earlier, options) != earlier
    other_passes = options.stock or options.baseline or options != options.without_passes()
    if other_passes or lacks_tf32 or (transforms and not options.winograd):
        return _rebuilt(path, number, entry, target, options)
    return artifact


def _rebuilt(path: Path, number: int, entry: "Entry", target: Target, options: Options) -> Artifact:
    program = stored_program(path, number, entry)
    from stridewise.passes.compiler.sources import compile_source

    options = on_target(keeping_tf32(options, stored_options(path, number)), target)
    return replace(
        compile_source(program, target, options), reference=bundle.read_reference(path, number)
    )
