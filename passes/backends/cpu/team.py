"""Makes every CPU dispatch run on the OpenMP threads that torch already has.

IREE's own workers sleep between calls while the caller waits, so each call pays several wake-ups,
which take milliseconds on a busy virtual machine. They also compete with torch's workers, which
spin after each op. On torch's team the caller takes part, and nobody competes.
"""

from importlib import resources

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from stridewise.passes.artifact import TEAM_MARKER, kernel_number
from stridewise.passes.ir.executables import Export, exports_of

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


def join_team(module: ir.Module) -> tuple[tuple[str, ...], int]:
    """Put a launcher in front of each kernel. Returns their names, and the scratch they need."""
    # Linking first leaves one executable, and so one copy of the launcher.
    PassManager.parse(_LINKING, module.context).run(module.operation)
    exports = exports_of(module)
    launcher = resources.files(__package__).joinpath("team.mlir").read_text()
    with module.context, ir.Location.unknown():
        shared = ir.Module.parse(launcher.replace("$MARKER", TEAM_MARKER.decode()))
        for export in exports:
            if "stridewise_launch" not in ir.SymbolTable(export.code):
                with ir.InsertionPoint(export.code.regions[0].blocks[0]):
                    for op in shared.body:
                        op.operation.clone()
            _wrap(export, kernel_number(export.name))
        scratch_bytes = max((export.local_memory_bytes for export in exports), default=0)
        for export in exports:
            # The team brings its own scratch; IREE would allocate and clear this on every launch.
            export.clear_local_memory()
    return tuple(export.name for export in exports), scratch_bytes


def _wrap(export: Export, number: int) -> None:
    kernel = ir.SymbolTable(export.code)[export.name]
    renamed = f"{export.name}_workgroup"
    kernel.attributes["sym_name"] = ir.StringAttr.get(renamed)
    kernel.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    entry = ir.Module.parse(_ENTRY.format(name=export.name, kernel=renamed, number=number))
    with ir.InsertionPoint(kernel):
        entry.body.operations[0].operation.clone()
