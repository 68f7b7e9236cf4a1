"""Compiles kernels to binaries in batches on all cores, unless they are in the cache."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from iree.compiler import ir

from stridewise.core.artifact import Dispatch, Listing, plain_symbol
from stridewise.errors import CompileError
from stridewise.machine import usable_cores
from stridewise.passes.cache import cache_key, find_piece, keep_piece
from stridewise.passes.compiler.child import run_compiler
from stridewise.passes.compiler.listings import DUMP_SOURCES, read_sources, write_dump
from stridewise.passes.ir.executables import exports_of
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.launch import Definition
from stridewise.passes.ir.modules import children, parse_module, to_bytecode
from stridewise.passes.ir.torch_ir import body_of
from stridewise.passes.targets.base import Backend, Code
from stridewise.progress import counting

# Starting the compiler takes as long as a small kernel, and a large batch leaves cores idle.
_FEWEST_IN_A_BATCH, _MOST_IN_A_BATCH = 6, 10
_BINARY = re.compile(r'executable \w+ @"?([\w$.]+)"? \{\s*hal.executable.binary public (.*)')


@dataclass(frozen=True)
class KernelBinary:
    """A compiled kernel, with its listing and the resources that it needs."""

    # The text of a `hal.executable.binary`, from the symbol on. On a CPU it holds the kernel's
    # whole batch, since making a library takes LLVM longer than most kernels do.
    binary: str = field(repr=False)
    listing: Listing = field(repr=False)
    resources: Mapping[str, int]
    scratch_bytes: int
    uses_pool: bool
    workgroup_size: tuple[int, ...]
    local_memory_bytes: int


class KernelCompiler:
    """Compiles a program's kernels in the background, and caches each one.

    `settings` is a digest of all that kernels depend on but their code. Without it, none is cached.
    """

    def __init__(self, backend: Backend[Any], settings: str | None, dump: Path | None) -> None:
        self._backend, self._settings, self._dump = backend, settings, dump
        self._cores, self._pool = usable_cores(), ThreadPoolExecutor(usable_cores())
        self._sources: dict[str, tuple[Definition | str, Dispatch]] = {}
        self._compiled: dict[str, KernelBinary] = {}
        self._waiting: list[str] = []
        self._started: list[tuple[Sequence[str], Future[dict[str, KernelBinary]]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def defer(self, definition: Definition) -> None:
        """Queue a kernel, so that idle cores compile it while later schedules are being chosen."""
        self._add(definition.name, definition, definition.kernel.dispatch)
        busy = sum(not future.done() for _, future in self._started)
        # Where most kernels are cached, few others will come to fill a batch.
        is_edit = len(self._compiled) > _FEWEST_IN_A_BATCH * (len(self._started) + 1) and not busy
        if len(self._waiting) >= (1 if is_edit else _FEWEST_IN_A_BATCH) and busy < self._cores:
            self._start(self._waiting[:_MOST_IN_A_BATCH])
            del self._waiting[:_MOST_IN_A_BATCH]

    def finish(
        self, module: ir.Module, dispatches: Mapping[str, Dispatch]
    ) -> dict[str, KernelBinary]:
        """Compile what remains, and return the binary of each kernel in `dispatches`.

        Any that was not deferred has its code in `module`.
        """
        for op in children(module.operation, "stream.executable"):
            name = op.attributes["sym_name"].value
            if name in dispatches and name not in self._sources:
                text = op.get_asm(use_local_scope=True, assume_verified=True)
                self._add(name, text, dispatches[name])
        waiting = [name for name in self._waiting if name in dispatches]
        rounds = ceil_div(len(waiting), self._cores * _MOST_IN_A_BATCH)
        count = min(ceil_div(len(waiting), 2), self._cores * rounds)
        missing = dispatches.keys() - self._compiled.keys()
        with counting("Compiling kernels", len(missing)) as advance:
            for first in range(count):
                self._start(waiting[first::count])
            while self._started:
                names, future = self._started.pop(0)
                if isinstance(future.exception(), CompileError):
                    # Compile the batch again one kernel at a time, so that the error names a layer.
                    for name in dispatches.keys() & names:
                        self._start([name], dispatches[name].origin).result()
                    continue
                for name, kernel in future.result().items():
                    self._compiled[name] = kernel
                    advance()
                    if self._settings:
                        keep_piece(self._key(name), kernel)
        return {name: self._compiled[name] for name in dispatches}

    def write_into(self, module: ir.Module) -> None:
        """Emit the deferred kernels' code into `module`, for a program that IREE compiles whole."""
        for op in children(module.operation, "stream.executable"):
            source, _ = self._sources.get(op.attributes["sym_name"].value, (None, None))
            if isinstance(source, Definition):
                with module.context, ir.Location.unknown():
                    source.define(op)

    def _key(self, name: str) -> str:
        source = self._sources[name][0]
        text = source if isinstance(source, str) else source.digest
        return cache_key(text.encode(), self._settings)

    def _add(self, name: str, source: Definition | str, dispatch: Dispatch) -> None:
        self._sources[name] = source, dispatch
        if self._settings and (found := find_piece(self._key(name), KernelBinary)):
            self._compiled[name] = found
        else:
            self._waiting.append(name)

    def _start(self, names: Sequence[str], subject: str = "") -> Future[dict[str, KernelBinary]]:
        batch = _batch({name: self._sources[name] for name in names}, self._backend)
        future = self._pool.submit(_compile, batch, subject, self._backend, self._dump)
        self._started.append((names, future))
        return future


def _batch(
    kernels: Mapping[str, tuple[Definition | str, Dispatch]], backend: Backend[Any]
) -> bytes:
    """Return the bytecode of a module that holds these kernels' executables."""
    module = parse_module("\n".join(text for text, _ in kernels.values() if isinstance(text, str)))
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
        for source, _ in kernels.values():
            if isinstance(source, Definition):
                source.define(source.declare())
        for executable in children(module.operation):
            executable.attributes["sym_visibility"] = ir.StringAttr.get("public")
            _set_pipeline_layout(
                executable, kernels[executable.attributes["sym_name"].value][1], backend
            )
    return to_bytecode(module)


def _set_pipeline_layout(
    executable: ir.Operation, dispatch: Dispatch, backend: Backend[Any]
) -> None:
    """Declare a kernel's bindings and their alignment, which IREE would infer from callers."""
    (function,) = children(next(children(executable, "builtin.module")), "func.func")
    is_binding = [str(arg.type) == "!stream.binding" for arg in body_of(function).arguments]
    aligned = f"{{stream.alignment = {backend.argument_alignment} : index}}"
    given = ", ".join(aligned if binding else "{}" for binding in is_binding)
    function.attributes["arg_attrs"] = ir.Attribute.parse(f"[{given}]")
    read = sum(is_binding) - dispatch.written
    flags = ["ReadOnly|Indirect"] * read + ["Indirect"] * dispatch.written
    bindings = ", ".join(f'#hal.pipeline.binding<storage_buffer, "{each}">' for each in flags)
    layout = f"constants = {is_binding.count(False)}, bindings = [{bindings}], flags = Indirect"
    attribute = ir.Attribute.parse(f"#hal.pipeline.layout<{layout}>")
    export = next(children(executable, "stream.executable.export"))
    export.attributes["hal.interface.layout"] = attribute


def _compile(
    source: bytes, subject: str, backend: Backend[Any], dump: Path | None
) -> dict[str, KernelBinary]:
    """Compile a batch of kernels in two runs of iree-compile, with `backend.finish` in between."""
    flags = [*backend.flags(), "--verify=false", "--mlir-disable-threading"]
    with tempfile.TemporaryDirectory(prefix="stridewise-") as name:
        folder, wanted = Path(name), "--iree-hal-dump-executable-{}-to=" + name
        try:
            first = [*flags, "--compile-from=stream", "--compile-to=executable-targets"]
            first += ["--emit-mlir-bytecode", DUMP_SOURCES]
            module = parse_module(run_compiler(source, first, subject, folder))
            sources, exports = read_sources(folder), exports_of(module)
            scratch = {export.name: export.local_memory_bytes for export in exports}
            on_pool, _ = backend.finish(module)
            public = ir.StringAttr.get("public", module.context)
            for executable in children(module.operation, "hal.executable"):
                executable.attributes["sym_visibility"] = public
            exports = exports_of(module)
            second = [*flags, "--compile-from=executable-targets", "--compile-to=hal"]
            second += ["--iree-hal-link-executables=false", *map(wanted.format, backend.dumped)]
            serialized = run_compiler(to_bytecode(module), second, subject).decode()
            if amend := backend.binary_amendment():
                serialized = amend(serialized)
            binaries = dict(_BINARY.findall(serialized))
            code = defaultdict(lambda: Code(None, {}), backend.read_code(folder, exports))
        finally:
            if dump:
                write_dump(dump, (), read_sources(folder), folder)
    return {
        export.name: KernelBinary(
            binaries[export.executable],
            Listing(sources[export.name], code[plain_symbol(export.name)].assembly),
            code[plain_symbol(export.name)].resources,
            scratch[export.name] if on_pool else 0,
            bool(on_pool),
            export.workgroup_size,
            export.local_memory_bytes,
        )
        for export in exports
    }
