"""Compiles a program for a target: it tries the cache, runs our passes, and then IREE."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stridewise.core.artifact import Artifact, Options, Stage
from stridewise.core.sizes import DynamicShapeError, with_sizes
from stridewise.core.targets import Target
from stridewise.errors import FileFormatError, UnsupportedError
from stridewise.files import replacing
from stridewise.formats.tunings import Key
from stridewise.machine import collector_paused
from stridewise.passes.cache import cache_key, cached, find_artifact, find_piece, keep_piece
from stridewise.passes.compiler.child import iree_version
from stridewise.passes.compiler.kernels import KernelCompiler
from stridewise.passes.compiler.linking import link
from stridewise.passes.compiler.lowered import Lowered
from stridewise.passes.compiler.pipeline import is_ours, run_passes, whole_pipeline
from stridewise.passes.compiler.planning import Planner, planner_for
from stridewise.passes.compiler.stock.translation import translate
from stridewise.passes.compiler.stock.vmfb import plain_program
from stridewise.passes.compiler.tuning_cache import stored_tuning
from stridewise.passes.frontend.program import Program
from stridewise.passes.ir.launch import described_kernels
from stridewise.passes.ir.locations import place_of, shorten_paths
from stridewise.passes.ir.modules import graph_of, parse_module, to_bytecode, to_listing
from stridewise.passes.ir.torch_ir import name_of
from stridewise.passes.kernels.gemm.problem import GemmProblem, with_shorter_epilogues
from stridewise.passes.kernels.generator import Generator, schedule_to_text
from stridewise.passes.targets.registry import backend_for
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.known_ops import why_left

# The last version that stores an op's properties by name. Later ones store them by position, which
# a release that gives the op another property misreads. Text would double the size of the weights.
_LASTING_BYTECODE = 4
# IR of more characters is kept only before and after the passes. It takes long to print.
_LONGEST_STAGED = 2**19


def compile_program(
    program: Program, target: Target, options: Options, dump: Path | None = None
) -> Artifact:
    """Compile a program, or fetch its binary from the cache, and attach its weights."""
    # The binary does not depend on the weights, so they are no part of the identity.
    described = program.name, program.interface, program.signature, program.traced
    identity = program.bytecode, *described
    artifact = compile_identified(identity, lambda: program, target, options, dump)
    manifest = replace(artifact.manifest, glossary=program.glossary)
    return replace(artifact, manifest=manifest, weights=program.weights)


def compile_identified(
    identity: tuple[bytes, *tuple[object, ...]],
    program: Callable[[], Program],
    target: Target,
    options: Options,
    dump: Path | None,
) -> Artifact:
    """Compile the program that `identity` stands for, with any tuned schedules.

    The artifact comes from the cache if it can, and then `program` need not be called. With a
    folder `dump`, it is compiled afresh, and that folder gets the IR and the code.
    """
    tunings: dict[str, str | None] = {}
    compilation = Compilation(target, options.without_passes(), partial(_tuned, tunings), tunings)
    backend, passes = compilation.backend, whole_pipeline(options)
    if dump or not (settings := toolchain_key(target, options)):
        return build(program(), compilation, dump, passes)
    compilation.default = partial(_default, settings)
    names = [step.name for step in passes]
    with KernelCompiler(backend, settings, None) as compiler, collector_paused():
        if all(map(is_ours, passes)):
            compilation.defer = compiler.defer
            return cached(
                cache_key(*identity, settings, names),
                lambda: _finish(_lower(program(), compilation, passes), compilation, compiler),
                partial(_is_current, target),
            )
        # A user's pass may depend on anything, so what counts is the IR that it leaves.
        lowered = _lower(program(), compilation, passes)
        content = lowered.source + to_bytecode(lowered.module)
        key = cache_key(content, *identity[1:], settings, names)
        return cached(key, lambda: _finish(lowered, compilation, compiler))


def toolchain_key(target: Target, options: Options) -> str | None:
    """Return a digest of all that a binary depends on but its program, or None if there is none.

    It covers only our own code, and not the weights in a plain module.
    """
    backend = backend_for(target, options := options.without_passes())
    if options.plain or not all(_is_ours(kind) for kind in (type(backend), *backend.generators)):
        return None
    return cache_key(b"", target, options, backend.flags(), iree_version(), backend.tools())


def find_current(key: str) -> Artifact | None:
    """Return the artifact that the cache holds under `key`, unless its tunings have changed."""
    artifact = find_artifact(key)
    return artifact if artifact and _is_current(artifact.manifest.target, artifact) else None


def write_plain_module(path: Path, artifact: Artifact) -> None:
    """Write a `.vmfb`. It is compiled anew from the artifact's IR, with its options and tunings."""
    target, options = artifact.manifest.target, replace(artifact.manifest.options, plain=True)
    plain = compile_program(plain_program(artifact), target, options)
    with replacing(path) as draft:
        draft.write_bytes(plain.binary)


def build(
    program: Program,
    compilation: Compilation,
    dump: Path | None = None,
    passes: Sequence[Pass] | None = None,
) -> Artifact:
    """Compile afresh. The folder `dump` gets the IR after each pass, and the kernels' code."""
    passes = whole_pipeline(compilation.options) if passes is None else passes
    with KernelCompiler(compilation.backend, None, dump) as compiler:
        artifact = _finish(
            _lower(program, compilation, passes, bool(dump)), compilation, compiler, dump
        )
    return replace(artifact, weights=program.weights)


def _finish(
    lowered: Lowered, compilation: Compilation, compiler: KernelCompiler, dump: Path | None = None
) -> Artifact:
    """Link the program's launches. Only IR that was not traced by us may go to IREE whole."""
    module, program, read = lowered.module.operation, lowered.program, None
    if not (compilation.options.stock or compilation.options.plain):
        with module.context:
            graph = graph_of(module)
            kernels = described_kernels(module, compilation.target)
            read = graph and planner_for(graph, kernels, program.interface)
    if isinstance(read, Planner):
        return link(lowered, read, compilation, compiler, dump)
    subject = place_of(name_of(read), read.location) if read else "IREE alone"
    if program.interface.symbols:
        raise DynamicShapeError(f"{subject} cannot take dynamic shapes: it has no kernel of ours")
    if read and (program.traced or compilation.updates):
        raise UnsupportedError(f"{subject} cannot be compiled: {why_left(read)}")
    compiler.write_into(lowered.module)
    return translate(lowered, compilation, dump)


def _default(settings: str, generator: Generator[Any, Any], problem: object) -> Any:
    """Return a problem's default schedule, cached because choosing takes as long as compiling."""
    if not generator.schedule_types:
        return generator.default(problem)
    key = cache_key(repr(problem).encode(), settings, generator.options.winograd)
    if text := find_piece(key, str):
        return generator.read_schedule(text)
    keep_piece(key, schedule_to_text(schedule := generator.default(problem)))
    return schedule


def _lower(
    program: Program, compilation: Compilation, passes: Sequence[Pass], is_dumped: bool = False
) -> Lowered:
    """Run the passes on a program, and keep the IR after each.

    The artifact's source is the IR that the last foreign pass left, so a rebuild needs none of
    those.
    """
    compilation.updates, whole = program.interface.updates, program.interface.functional
    compilation.has_phases = bool(program.interface.counts)
    if compilation.updates and (compilation.options.stock or compilation.options.plain):
        raise UnsupportedError(f"{program.name} updates tensors in place, which only a bundle can")
    for spec in (*whole.inputs, *whole.outputs):
        compilation.backend.check(with_sizes(spec))
    module = parse_module(program.bytecode, program.name)
    shorten_paths(module.operation)
    source = to_bytecode(module, _LASTING_BYTECODE)
    stages = [Stage("input", to_listing(module.operation))]
    keeps_all = is_dumped or len(stages[0].ir) <= _LONGEST_STAGED
    for step in run_passes(module, passes, compilation):
        if keeps_all or step is passes[-1]:
            stages.append(Stage(step.name, to_listing(module.operation)))
        if not is_ours(step):
            source = to_bytecode(module, _LASTING_BYTECODE)
    return Lowered(program, module, stages, source)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("stridewise.")


def _tuned(seen: dict[str, str | None], generator: Generator[Any, Any], problem: object) -> Any:
    """Return the problem's tuned schedule, or else that of the same GEMM with fewer ops fused."""
    shorter = with_shorter_epilogues(problem) if isinstance(problem, GemmProblem) else ()
    for key in map(generator.tuning_key, (problem, *shorter)):
        if (name := f"{key.problem} {key.generator}") not in seen:
            seen[name] = _stored(name, generator.target)
        if not (text := seen[name]):
            continue
        try:
            if generator.accepts(problem, found := generator.read_schedule(text)):
                return found
        except FileFormatError as error:
            warnings.warn(f"a tuned schedule is not used: {error}", stacklevel=1)
    return None


def _stored(name: str, target: Target) -> str | None:
    problem, version = name.split(maxsplit=1)
    tuning = stored_tuning(Key(problem, target.machine, version), target.device_name)
    return tuning.schedule if tuning else None


def _is_current(target: Target, artifact: Artifact) -> bool:
    """Return whether a cached artifact was built with the tunings that are stored now."""
    return all(_stored(name, target) == used for name, used in artifact.manifest.tunings.items())
