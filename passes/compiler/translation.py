"""A graph with ops that are left to IREE, through all of iree-compile, with stops to amend it."""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir

from stridewise.errors import UnsupportedError
from stridewise.passes.artifact import Artifact, Listing, plain_symbol
from stridewise.passes.backends.base import Code
from stridewise.passes.compiler.alignment import align_bindings
from stridewise.passes.compiler.borrowing import protect_arguments
from stridewise.passes.compiler.child import run_compiler
from stridewise.passes.compiler.launches import (
    arena_bytes_of,
    check_assertions,
    check_bindings,
    launches_of,
)
from stridewise.passes.compiler.linking import with_code
from stridewise.passes.compiler.listings import DUMP_SOURCES, read_sources, write_dump
from stridewise.passes.compiler.lowered import Lowered
from stridewise.passes.compiler.stream_plan import plan_of_streams
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.executables import exports_of
from stridewise.passes.ir.frozen import weights_as_literals, weights_as_parameters
from stridewise.passes.ir.launch import described_kernels, has_structured_kernels
from stridewise.passes.ir.locations import origin_of
from stridewise.passes.ir.modules import children, descendants, parse_module, to_bytecode
from stridewise.passes.ops.known import why_unknown
from stridewise.passes.transforms.base import Compilation

# Between code generation and serialization.
_HALFWAY = "executable-targets"
_COMPUTING = ("torch.aten.", "torch.operator", "torch.prims.", "linalg.")


def translate(lowered: Lowered, compilation: Compilation, dump: Path | None = None) -> Artifact:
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
    hosts = [op for op in children(module.operation) if op.name != "stream.executable"]
    ops = [*hosts, *(op for host in hosts for op in descendants(host))]
    if not compilation.options.stock:
        _require_known(filter(_computes, ops), program.traced)
    # Halfway, weights sit inside attributes that bytecode holds as text, which loses their data.
    as_text = any(map(_holds_weights, ops))
    left_to_iree = any(map(_computes, ops)) or has_structured_kernels(module.operation)
    # Verifying after each of IREE's passes takes a third of a compile. It catches bad lowerings of
    # torch's ops, while our own kernels are verified as they go in, and again halfway.
    flags = [*backend.flags(), *["--verify=false"] * (not left_to_iree)]
    ours = described_kernels(module.operation, compilation.target)
    given, resuming = to_bytecode(module), list[str]()

    def advance(to: str, *more: str) -> ir.Module:
        form = "--mlir-print-debuginfo" if as_text else "--emit-mlir-bytecode"
        return parse_module(
            run_compiler(
                given, [*flags, *resuming, f"--compile-to={to}", form, *more], folder=dumps
            )
        )

    for phase, repair in backend.repairs.items() if left_to_iree else ():
        repair(module := advance(phase))
        given, resuming = _written(module, as_text), [f"--compile-from={phase}"]
    module = advance(_HALFWAY, DUMP_SOURCES)
    check_assertions(module)
    check_bindings(module, backend.most_bindings)
    protect_arguments(module)
    align_bindings(module, backend.alignment)
    sources = read_sources(dumps)
    symbols, scratch_bytes = backend.finish(module)
    wanted = (f"--iree-hal-dump-executable-{kind}-to={dumps}" for kind in backend.dumped)
    binary = run_compiler(
        _written(module, as_text), [*flags, f"--compile-from={_HALFWAY}", *wanted]
    )
    code = defaultdict(lambda: Code(None, {}), backend.read_code(dumps, exports_of(module)))
    listings = {
        name: Listing(text, code[plain_symbol(name)].assembly) for name, text in sources.items()
    }
    launches, intermediate_bytes = launches_of(module, ours, listings, program.interface)
    for dispatch in launches:
        for spec in dispatch.operands:
            backend.check_size(
                spec,
                dispatch.source
                and f"a tensor of {dispatch.module or 'an op'} at {dispatch.source}",
            )
    manifest = lowered.manifest(
        compilation,
        listings,
        dispatches=tuple(
            replace(d, resources=code[plain_symbol(d.name)].resources) for d in launches
        ),
        arena_bytes=arena_bytes_of(module),
        intermediate_bytes=intermediate_bytes,
        scratch_bytes=scratch_bytes,
        symbols=symbols,
    )
    # IREE's runtime takes a plain module's tensors as views, and a reorder's with their lengths.
    if (spans := backend.code_in(binary)) and not compilation.options.plain:
        tensors = *manifest.interface.inputs, *manifest.written
        if tensors and (plan := plan_of_streams(module, [spec.nbytes for spec in tensors])):
            exports = {export.name: export for export in exports_of(module)}
            manifest = replace(manifest, plan=with_code(plan, spans, exports))
    return Artifact(manifest, binary, source)


def _require_known(ops: Iterable[ir.Operation], refuse: bool) -> None:
    for op in (op for op in ops if op.name.startswith("torch.")):
        dtypes = {
            torch_ir.dtype_of(v) for v in (*op.operands, *op.results) if torch_ir.is_tensor(v)
        }
        if reason := why_unknown(name := torch_ir.name_of(op), dtypes, lowered=True):
            subject = " at ".join(filter(None, (name, origin_of(op.location)[1])))
            if refuse:
                raise UnsupportedError(f"{subject} cannot be compiled: {reason}")
            warnings.warn(f"{subject} is left to IREE, though {reason}", stacklevel=1)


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
