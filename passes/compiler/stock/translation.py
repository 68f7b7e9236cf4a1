"""Compiles a graph with ops that are left to IREE, stopping iree-compile to repair its IR."""

import tempfile
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir

from stridewise.core.artifact import Artifact, Listing, plain_symbol
from stridewise.passes.compiler.child import run_compiler
from stridewise.passes.compiler.listings import DUMP_SOURCES, read_sources, write_dump
from stridewise.passes.compiler.lowered import Lowered
from stridewise.passes.compiler.stock.alignment import align_bindings
from stridewise.passes.compiler.stock.borrowing import protect_arguments
from stridewise.passes.compiler.stock.copy_before_updates import CopyBeforeUpdates
from stridewise.passes.compiler.stock.externalize_buffers import ExternalizeBuffers
from stridewise.passes.compiler.stock.launches import (
    arena_bytes_of,
    check_assertions,
    check_bindings,
    launches_of,
)
from stridewise.passes.compiler.stock.loop_order import match_loop_orders
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.executables import exports_of
from stridewise.passes.ir.frozen import weights_as_literals, weights_as_parameters
from stridewise.passes.ir.launch import described_kernels
from stridewise.passes.ir.locations import place_of
from stridewise.passes.ir.modules import children, descendants, parse_module, to_bytecode
from stridewise.passes.targets.base import Code
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.known_ops import why_left

# This phase of iree-compile lies between code generation and serialization.
_HALFWAY = "executable-targets"
WHOLE_PROGRAM_PASSES = (CopyBeforeUpdates(), ExternalizeBuffers())
_COMPUTING = ("torch.aten.", "torch.operator", "torch.prims.", "linalg.")


def translate(lowered: Lowered, compilation: Compilation, dump: Path | None = None) -> Artifact:
    """Compile a whole lowered program with IREE. The folder `dump` gets the IR and the code."""
    with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
        try:
            return _translate(lowered, compilation, Path(folder))
        finally:
            if dump:
                write_dump(dump, lowered.stages, read_sources(Path(folder)), Path(folder))


def _translate(lowered: Lowered, compilation: Compilation, dumps: Path) -> Artifact:
    (program, module, _, source), backend = lowered, compilation.backend
    with module.context, ir.Location.unknown():
        if compilation.options.plain and program.weights:
            weights_as_literals(module.operation, program.weights)
        weights_as_parameters(module.operation)
        for step in WHOLE_PROGRAM_PASSES:
            step.apply(module.operation, compilation)
    hosts = [op for op in children(module.operation) if op.name != "stream.executable"]
    ops = [*hosts, *(op for host in hosts for op in descendants(host))]
    for op in () if compilation.options.stock else filter(_computes, ops):
        if op.name.startswith("torch."):
            subject = place_of(torch_ir.name_of(op), op.location)
            warnings.warn(f"{subject} is left to IREE, though {why_left(op)}", stacklevel=1)
    # Halfway, weights sit inside attributes that bytecode holds as text, which loses their data.
    as_text = any(map(_holds_weights, ops))
    left_to_iree = any(map(_computes, ops))
    # Verifying after each of IREE's passes takes a third of a compile. It catches bad lowerings of
    # torch's ops, while our own kernels are verified as they go in, and again halfway.
    flags = [*backend.flags(), *["--verify=false"] * (not left_to_iree)]
    ours = described_kernels(module.operation, compilation.target)
    given, resuming = to_bytecode(module), list[str]()

    def advance(to: str, *more: str) -> ir.Module:
        form = "--mlir-print-debuginfo" if as_text else "--emit-mlir-bytecode"
        command = [*flags, *resuming, f"--compile-to={to}", form, *more]
        return parse_module(run_compiler(given, command, folder=dumps))

    if left_to_iree and backend.is_spirv:
        match_loop_orders(module := advance("stream"))
        given, resuming = _written(module, as_text), ["--compile-from=stream"]
    module = advance(_HALFWAY, DUMP_SOURCES)
    check_assertions(module)
    check_bindings(module, backend.most_bindings)
    protect_arguments(module)
    align_bindings(module, backend.alignment)
    sources = read_sources(dumps)
    symbols, scratch_bytes = backend.finish(module)
    wanted = (f"--iree-hal-dump-executable-{kind}-to={dumps}" for kind in backend.dumped)
    remaining = [*flags, f"--compile-from={_HALFWAY}", *wanted]
    given = _written(module, as_text)
    if amend := backend.binary_amendment():
        given = amend(run_compiler(given, [*remaining, "--compile-to=hal"]).decode()).encode()
        remaining = [*flags, "--compile-from=hal"]
    binary = run_compiler(given, remaining)
    code = defaultdict(lambda: Code(None, {}), backend.read_code(dumps, exports_of(module)))
    listings = {
        name: Listing(text, code[plain_symbol(name)].assembly) for name, text in sources.items()
    }
    launches, intermediate_bytes = launches_of(module, ours, listings, program.interface)
    for dispatch in launches:
        backend.check_dispatch(dispatch)
    described = (replace(d, resources=code[plain_symbol(d.name)].resources) for d in launches)
    manifest = lowered.manifest(
        compilation,
        listings,
        dispatches=tuple(described),
        arena_bytes=arena_bytes_of(module),
        intermediate_bytes=intermediate_bytes,
        scratch_bytes=scratch_bytes,
        symbols=symbols,
    )
    return Artifact(manifest, binary, source)


def _holds_weights(op: ir.Operation) -> bool:
    for at in range(len(op.attributes)):
        with suppress(ValueError):
            return ir.DenseResourceElementsAttr(op.attributes[at].attr) is not None
    return False


def _computes(op: ir.Operation) -> bool:
    return bool(op.name.startswith(_COMPUTING) and op.name != "torch.aten.view")


def _written(module: ir.Module, as_text: bool) -> bytes:
    if not as_text:
        return to_bytecode(module)
    return bytes(module.operation.get_asm(binary=True, enable_debug_info=True))
