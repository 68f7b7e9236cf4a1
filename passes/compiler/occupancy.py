"""Tells ptxas that a CUDA kernel's registers matter more than how many copies of it run."""

from iree.compiler import ir

from stridewise.passes.compiler.executables import exports_of


def prefer_registers(module: ir.Module) -> None:
    """Given only a workgroup's size, ptxas spills a few values to fit one more workgroup."""
    with module.context:
        for export in exports_of(module):
            kernel = ir.SymbolTable(export.code)[export.name]
            kernel.attributes["nvvm.minctasm"] = ir.Attribute.parse("1 : i32")
