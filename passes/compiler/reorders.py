"""Compiles the ragged reorder: one binary for all shapes, described anew for each."""

import functools
from dataclasses import replace
from pathlib import Path

from stridewise.passes.artifact import Artifact, Interface, Options
from stridewise.passes.backends.registry import backend_for
from stridewise.passes.cache import cache_key, cached
from stridewise.passes.compiler.child import iree_version
from stridewise.passes.compiler.driver import build
from stridewise.passes.export.program import Program
from stridewise.passes.ir.modules import to_bytecode
from stridewise.passes.ops.ragged.program import CHECK, RaggedGenerator
from stridewise.passes.reordering import Reordering, sizes_for
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.targets import Target
from stridewise.passes.transforms.base import Compilation


@functools.cache
def compile_reordering(kind: Reordering, target: Target) -> Artifact:
    """Its interface is empty, since each call brings its own sizes."""
    return cached(cache_key(b"", kind, target, iree_version()), lambda: _build(kind, target))


def compile_reorder(
    signature: ReorderSignature, target: Target, options: Options, dump: Path | None = None
) -> Artifact:
    kind = signature.reordering(optimized=not options.baseline)
    sizes = sizes_for(kind, signature.shape, target)
    shared = _build(kind, target, dump) if dump else compile_reordering(kind, target)
    inputs, outputs = signature.arguments, signature.results
    offsets = tuple(spec for spec in inputs if spec.name != "values")
    values = tuple(spec for spec in inputs if spec.name == "values")
    operands = {CHECK: (*offsets, outputs[1]), kind.name: (*values, outputs[0])}
    dispatches = tuple(
        replace(dispatch, operands=specs, bytes=sum(spec.nbytes for spec in specs))
        if (specs := operands.get(dispatch.name))
        else dispatch
        for dispatch in shared.manifest.dispatches
    )
    manifest = replace(
        shared.manifest,
        name=signature.name,
        options=options.without_passes(),
        interface=Interface(inputs, outputs),
        dispatches=dispatches,
        signature=signature.to_json(),
        sizes=tuple(map(int, sizes)),
    )
    return replace(shared, manifest=manifest)


def _build(kind: Reordering, target: Target, dump: Path | None = None) -> Artifact:
    generator = backend_for(target).generator_for(kind)
    assert isinstance(generator, RaggedGenerator)
    program = Program(kind.name, Interface((), ()), to_bytecode(generator.module(kind)))
    return build(program, Compilation(target), dump, passes=())
