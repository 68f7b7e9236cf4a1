"""A program and a target to an artifact."""

import io
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from iree.compiler import ir

from stridewise.passes.artifact import Artifact, Listing, Manifest, Options
from stridewise.passes.compiler.alignment import align_bindings
from stridewise.passes.compiler.borrowing import protect_arguments
from stridewise.passes.compiler.cache import cache_key, cached
from stridewise.passes.compiler.child import iree_version, run_compiler
from stridewise.passes.compiler.executables import (
    arena_bytes_of,
    check_assertions,
    exports_of,
    launches_of,
)
from stridewise.passes.compiler.gpu_code import read_gpu_code
from stridewise.passes.compiler.listings import abridged, read_assembly, read_sources, write_dump
from stridewise.passes.compiler.loop_order import match_loop_orders
from stridewise.passes.compiler.occupancy import prefer_registers
from stridewise.passes.compiler.ptxas import ptxas_path
from stridewise.passes.compiler.refusals import check_ops, check_supported
from stridewise.passes.compiler.targets import compiler_flags
from stridewise.passes.compiler.team import join_team
from stridewise.passes.export.program import Program, parse_module, to_bytecode
from stridewise.passes.targets import CpuTarget, Target
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.pipeline import PIPELINE, STOCK_PIPELINE, run_passes
from stridewise.passes.tuning.records import Key, kernel_generator, machine_of
from stridewise.passes.tuning.store import stored_tuning

# We read and amend the module at this point, between code generation and serialization.
_HALFWAY = "executable-targets"
_KERNELS_FORMED = "stream"
# The last version that stores an op's properties by name. Later ones store them by position, which
# a release that gives the op another property misreads. Text would double the size of the weights.
_LASTING_BYTECODE = 4
# Verifying after each of IREE's passes takes a third of a compile. It catches bad lowerings of
# these ops, while our own kernels are verified as they go in, and again halfway.
_LEFT_TO_IREE = re.compile(r"torch\.aten\.(?!view\b)|torch\.operator|torch\.prims\.|linalg\.")


def compile_program(
    program: Program, target: Target, options: Options, dump: Path | None = None
) -> Artifact:
    identity = (program.bytecode, program.name, program.interface, program.signature)
    return compile_identified(identity, lambda: program, target, options, dump)


def compile_identified(
    identity: tuple[bytes, *tuple[object, ...]],
    program: Callable[[], Program],
    target: Target,
    options: Options,
    dump: Path | None,
) -> Artifact:
    """With any tuned schedules. From the cache, unless the folder `dump` is to get the code."""

    def tuned(key: Key) -> str | None:
        tuning = stored_tuning(key, target.device_name)
        return tuning.schedule if tuning else None

    def is_current(artifact: Artifact) -> bool:
        return all(
            tuned(Key(problem, machine_of(target), kernel_generator())) == schedule
            for problem, schedule in artifact.manifest.tunings.items()
        )

    def afresh() -> Artifact:
        return build(program(), Compilation(target, options, tuned=tuned), dump)

    if dump:
        return afresh()
    assembler = ptxas_path() if target.backend == "cuda" else None
    settings = (target, options, compiler_flags(target), iree_version(), assembler)
    return cached(cache_key(*identity, *settings), afresh, is_current)


def build(
    program: Program,
    compilation: Compilation,
    dump: Path | None = None,
    passes: Sequence[Pass] = PIPELINE,
) -> Artifact:
    """Compile afresh. The folder `dump` gets the IR after each pass, and the kernels' code."""
    target, options = compilation.target, compilation.options
    check_supported(program.interface, target)
    flags = compiler_flags(target)
    module = parse_module(program.bytecode, program.name)
    source = _lasting_bytecode(module)
    stages = run_passes(module, STOCK_PIPELINE if options.stock else passes, compilation)
    # Halfway, weights sit inside attributes that bytecode holds as text, which loses their data.
    as_text = "dense_resource<" in stages[-1].ir
    left_to_iree = _LEFT_TO_IREE.search(stages[-1].ir)
    checks = [] if left_to_iree else ["--verify=false"]
    check_ops(stages[-1].ir)
    with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
        dumps = Path(folder)
        advance = partial(_advance, flags=[*flags, *checks], as_text=as_text)
        given, resuming = to_bytecode(module), []
        if left_to_iree and target.backend in ("vulkan", "metal"):
            module = advance(given, _KERNELS_FORMED)
            match_loop_orders(module)
            given, resuming = _written(module, as_text), [f"--compile-from={_KERNELS_FORMED}"]
        module = advance(
            given, _HALFWAY, *resuming, f"--iree-hal-dump-executable-sources-to={dumps}"
        )
        check_assertions(module)
        protect_arguments(module)
        align_bindings(module)
        sources = read_sources(dumps)
        on_team = isinstance(target, CpuTarget) and not options.stock
        symbols, scratch_bytes = join_team(module) if on_team else ((), 0)
        if target.backend == "cuda" and not options.stock:
            prefer_registers(module)
        second_half = [
            f"--compile-from={_HALFWAY}",
            f"--iree-hal-dump-executable-intermediates-to={dumps}",
            f"--iree-hal-dump-executable-binaries-to={dumps}",
        ]
        binary = run_compiler(_written(module, as_text), [*flags, *checks, *second_half])
        if dump:
            write_dump(dump, stages, sources, dumps)
        if isinstance(target, CpuTarget):
            code, assembly = {}, read_assembly(dumps, list(sources))
        else:
            code = read_gpu_code(dumps, target, exports_of(module))
            assembly = {name: kernel.assembly for name, kernel in code.items() if kernel.assembly}
    listings = {name: Listing(text, assembly.get(name)) for name, text in sources.items()}
    launches, intermediate_bytes = launches_of(
        module, compilation.kernels, listings, program.interface
    )
    stages, listings = abridged(stages, listings)
    dispatches = tuple(
        replace(dispatch, resources=code[dispatch.name].resources)
        if dispatch.name in code
        else dispatch
        for dispatch in launches
    )
    manifest = Manifest(
        name=program.name,
        target=target,
        options=options,
        iree_version=iree_version(),
        flags=tuple(flags),
        interface=program.interface,
        dispatches=dispatches,
        arena_bytes=arena_bytes_of(module),
        scratch_bytes=scratch_bytes,
        symbols=symbols,
        stages=tuple(stages),
        listings=listings,
        signature=program.signature,
        intermediate_bytes=intermediate_bytes,
        tunings=compilation.tunings,
    )
    return Artifact(manifest, binary, source)


def _advance(source: bytes, to: str, *more: str, flags: Sequence[str], as_text: bool) -> ir.Module:
    form = "--mlir-print-debuginfo" if as_text else "--emit-mlir-bytecode"
    return parse_module(run_compiler(source, [*flags, f"--compile-to={to}", form, *more]))


def _written(module: ir.Module, as_text: bool) -> bytes:
    if not as_text:
        return to_bytecode(module)
    return bytes(module.operation.get_asm(binary=True, enable_debug_info=True))


def _lasting_bytecode(module: ir.Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream, desired_version=_LASTING_BYTECODE)
    return stream.getvalue()
