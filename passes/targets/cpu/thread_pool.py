"""Makes every CPU dispatch run on the OpenMP threads that torch already has.

IREE's own workers sleep between calls while the caller waits, so each call pays several wake-ups,
which take milliseconds on a busy virtual machine. They also compete with torch's workers, which
spin after each op. In torch's thread pool the caller takes part, and nobody competes.
"""

from importlib import resources

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from stridewise.core.artifact import POOL_MARKER, kernel_number
from stridewise.passes.ir.executables import Export, exports_of
from stridewise.passes.ir.index import round_up

_LINKING = "builtin.module(iree-llvmcpu-link-executables{target=llvm-cpu})"
_ENTRY = """
llvm.func @"{name}"(%environment: !llvm.ptr, %dispatch: !llvm.ptr, %workgroup: !llvm.ptr) -> i32 {{
  %entry = llvm.mlir.addressof @"{name}" : !llvm.ptr
  llvm.call @stridewise_note(%entry) : (!llvm.ptr) -> ()
  %kernel = llvm.mlir.addressof @"{kernel}" : !llvm.ptr
  %number = llvm.mlir.constant({number} : i64) : i64
  %status = llvm.call @stridewise_launch(%environment, %dispatch, %workgroup, %kernel, %number)
      : (!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr, i64) -> i32
  llvm.return %status : i32
}}
llvm.func @"{kernel}"(!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
llvm.func @stridewise_launch(!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr, i64) -> i32
llvm.func @stridewise_note(!llvm.ptr)
"""
_RUNTIMES_POOL = f"""
llvm.mlir.global internal constant @stridewise_marker("{POOL_MARKER.decode()}") {{alignment = 8}}
llvm.func internal @stridewise_pool() -> !llvm.ptr {{
  %marker = llvm.mlir.addressof @stridewise_marker : !llvm.ptr
  // Volatile, because the runtime replaces what the compiler sees here.
  %pool = llvm.load volatile %marker : !llvm.ptr -> !llvm.ptr
  llvm.return %pool : !llvm.ptr
}}
"""
# For IREE's own workers, whose local memory may be too small. Untouched slots take no memory.
_OWN_POOL = """
llvm.mlir.global internal @stridewise_scratch(#llvm.zero) {{alignment = 64}}
    : !llvm.array<{slots} x array<{stride} x i8>>
llvm.mlir.global internal @stridewise_locks(#llvm.zero) : !llvm.array<{slots} x i32>
llvm.mlir.global internal @stridewise_own() : !pool {{
  %scratch = llvm.mlir.addressof @stridewise_scratch : !llvm.ptr
  %stride = llvm.mlir.constant({stride} : i64) : i64
  %slots = llvm.mlir.constant({slots} : i64) : i64
  %locks = llvm.mlir.addressof @stridewise_locks : !llvm.ptr
  %0 = llvm.mlir.zero : !pool
  %1 = llvm.insertvalue %scratch, %0[8] : !pool
  %2 = llvm.insertvalue %stride, %1[9] : !pool
  %3 = llvm.insertvalue %slots, %2[10] : !pool
  %4 = llvm.insertvalue %locks, %3[11] : !pool
  llvm.return %4 : !pool
}}
llvm.func internal @stridewise_pool() -> !llvm.ptr {{
  %pool = llvm.mlir.addressof @stridewise_own : !llvm.ptr
  llvm.return %pool : !llvm.ptr
}}
"""


def use_thread_pool(module: ir.Module, own_slots: int = 0) -> tuple[tuple[str, ...], int]:
    """Put a launcher in front of each kernel. Return the kernels' names and their scratch bytes.

    With `own_slots` the binary holds scratch for that many threads, and needs no runtime of ours.
    """
    # Linking first leaves one executable, and so one copy of the launcher.
    PassManager.parse(_LINKING, module.context).run(module.operation)
    exports = exports_of(module)
    launcher = resources.files(__package__).joinpath("thread_pool.mlir").read_text()
    scratch_bytes = max((export.local_memory_bytes for export in exports), default=0)
    own = _OWN_POOL.format(slots=own_slots, stride=round_up(scratch_bytes + 1, 64))
    with module.context, ir.Location.unknown():
        shared = ir.Module.parse(launcher.replace("$POOL", own if own_slots else _RUNTIMES_POOL))
        for export in exports:
            if "stridewise_launch" not in ir.SymbolTable(export.code):
                with ir.InsertionPoint(export.code.regions[0].blocks[0]):
                    for op in shared.body:
                        op.operation.clone()
            _wrap(export, kernel_number(export.name))
        for export in exports:
            # The pool has its own scratch; IREE would allocate and clear this on every launch.
            export.clear_local_memory()
    return tuple(export.name for export in exports), scratch_bytes


def _wrap(export: Export, number: int) -> None:
    """Rename a kernel, and give its old name to an entry point that calls the launcher."""
    kernel = ir.SymbolTable(export.code)[export.name]
    renamed = f"{export.name}_workgroup"
    kernel.attributes["sym_name"] = ir.StringAttr.get(renamed)
    kernel.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    entry = ir.Module.parse(_ENTRY.format(name=export.name, kernel=renamed, number=number))
    with ir.InsertionPoint(kernel):
        entry.body.operations[0].operation.clone()
