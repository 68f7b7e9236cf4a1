"""A program and a target to an artifact."""

import tempfile
from pathlib import Path

from stridewise.passes.artifact import Artifact, Listing, Manifest, Options
from stridewise.passes.compiler.cache import cache_key, cached
from stridewise.passes.compiler.child import iree_version, run_compiler
from stridewise.passes.compiler.executables import arena_bytes_of, dispatches_of
from stridewise.passes.compiler.listings import read_assembly, read_sources
from stridewise.passes.compiler.targets import compiler_flags
from stridewise.passes.compiler.team import join_team
from stridewise.passes.export.exporter import export_signature
from stridewise.passes.export.program import Program, parse_module, to_bytecode
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.targets import CpuTarget, Target
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.pipeline import PIPELINE, STOCK_PIPELINE, run_passes

# We read and amend the module at this point, between code generation and serialization.
_HALFWAY = "executable-targets"


def compile_signature(signature: Signature, target: Target, options: Options) -> Artifact:
    return compile_program(export_signature(signature), target, options)


def compile_program(program: Program, target: Target, options: Options) -> Artifact:
    """Compile, or fetch from the cache."""
    described = (program.name, program.interface, program.signature)
    settings = (target, options, compiler_flags(target), iree_version())
    key = cache_key(program.bytecode, *described, *settings)
    return cached(key, lambda: build(program, Compilation(target, options)))


def build(program: Program, compilation: Compilation) -> Artifact:
    """Compile afresh."""
    target, options = compilation.target, compilation.options
    flags = compiler_flags(target)
    module = parse_module(program.bytecode)
    stages = run_passes(module, STOCK_PIPELINE if options.stock else PIPELINE, compilation)
    with tempfile.TemporaryDirectory(prefix="stridewise-") as dumps:
        first_half = [
            f"--compile-to={_HALFWAY}",
            "--emit-mlir-bytecode",
            f"--iree-hal-dump-executable-sources-to={dumps}",
        ]
        module = parse_module(run_compiler(to_bytecode(module), [*flags, *first_half]))
        sources = read_sources(Path(dumps))
        on_team = isinstance(target, CpuTarget) and not options.stock
        symbols, scratch_bytes = join_team(module) if on_team else ((), 0)
        second_half = [
            f"--compile-from={_HALFWAY}",
            f"--iree-hal-dump-executable-intermediates-to={dumps}",
        ]
        binary = run_compiler(to_bytecode(module), [*flags, *second_half])
        assembly = read_assembly(Path(dumps), list(sources))
    listings = {name: Listing(source, assembly.get(name)) for name, source in sources.items()}
    manifest = Manifest(
        name=program.name,
        target=target,
        options=options,
        iree_version=iree_version(),
        flags=tuple(flags),
        interface=program.interface,
        dispatches=dispatches_of(module, compilation.kernels, listings),
        arena_bytes=arena_bytes_of(module),
        scratch_bytes=scratch_bytes,
        symbols=symbols,
        stages=tuple(stages),
        listings=listings,
        signature=program.signature,
    )
    return Artifact(manifest, binary, program.bytecode)
