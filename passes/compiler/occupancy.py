"""Tells ptxas that a CUDA kernel's registers matter more than how many copies of it run."""

from iree.compiler import ir

from stridewise.passes.compiler.executables import exports_of
from stridewise.passes.kernels.cuda.ptx import RESIDENT_WORKGROUPS


def prefer_registers(module: ir.Module) -> None:
    """Given only a workgroup's size, ptxas spills a few values to fit one more workgroup."""
    with module.context:
        for export in exports_of(module):
            kernel = ir.SymbolTable(export.code)[export.name]
            if RESIDENT_WORKGROUPS not in kernel.attributes:
                kernel.attributes[RESIDENT_WORKGROUPS] = ir.Attribute.parse("1 : i32")
