"""The cases of a bundle as jobs. Only rebuilding imports the compiler."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stridewise.passes.archive import read_artifact, read_index, read_reference, read_source
from stridewise.passes.artifact import Artifact, Options
from stridewise.passes.compiler.presence import require_compiler
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.targets import Target
from stridewise.runtime_bench.measure.jobs import Batch, Job
from stridewise.runtime_bench.runtime.opening import find_target
from stridewise.runtime_bench.runtime.session import check_release

if TYPE_CHECKING:
    from stridewise.passes.archive import Entry
    from stridewise.passes.export.program import Program


def bundle_batch(path: Path, target_name: str | None = None, device: str | None = None) -> Batch:
    """The stored binaries, unless `target_name` asks for another target than theirs."""
    entries = read_index(path)
    stored = entries[0].target
    if (target_name or "auto").lower() in ("auto", stored, stored.partition(":")[0]):
        check_release(str(path), entries[0].iree_version)
        manifest = read_artifact(path, 0).manifest
        target, flags, build = manifest.target, list(manifest.flags), _stored
    else:
        require_compiler(f"{path} is for {stored}, and rebuilding it")
        from stridewise.passes.compiler.targets import compiler_flags

        target = find_target(target_name or stored, device)
        flags, build = compiler_flags(target), _rebuilt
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
    require_compiler()
    if entry.signature and (signature := signature_from_json(entry.signature)).shares_binary:
        # Its IR is for one target, and its signature says all there is to it.
        return signature
    from stridewise.passes.export.program import Program

    source, reference = read_source(path, number), read_reference(path, number)
    return Program(entry.name, entry.interface, source, entry.signature, reference=reference)


def _stored(path: Path, number: int, entry: "Entry", target: Target, options: Options) -> Artifact:
    artifact = read_artifact(path, number)
    may_have_winograd = artifact.manifest.options.winograd and target.backend == "cpu"
    if options.stock or options.baseline or (may_have_winograd and not options.winograd):
        return _rebuilt(path, number, entry, target, options)
    return artifact


def _rebuilt(path: Path, number: int, entry: "Entry", target: Target, options: Options) -> Artifact:
    program = stored_program(path, number, entry)
    from stridewise.passes.compiler.sources import compile_source

    return replace(compile_source(program, target, options), reference=read_reference(path, number))
