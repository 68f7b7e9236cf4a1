"""Compiles one generated kernel that no torch graph stands behind."""

from iree.compiler import ir

from stridewise.passes.artifact import ENTRY_POINT, Artifact, Interface
from stridewise.passes.compiler.driver import build
from stridewise.passes.export.program import Program, parse_module, to_bytecode
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary
from stridewise.passes.targets import Target
from stridewise.passes.transforms import torch_ir
from stridewise.passes.transforms.base import Compilation


def compile_kernel(kernel: KernelDefinition, target: Target) -> Artifact:
    *inputs, output = kernel.dispatch.operands
    compilation = Compilation(target)
    module = parse_module(f"func.func @{ENTRY_POINT}() {{ return }}")
    (function,) = torch_ir.functions(module.operation)
    terminator = torch_ir.terminator_of(function)
    with module.context, torch_ir.before(terminator):
        *kinds, result = (torch_ir.tensor_type(s.memory_shape, s.dtype) for s in (*inputs, output))
        arguments = [torch_ir.body_of(function).add_argument(k, function.location) for k in kinds]
        library = KernelLibrary(module.operation, target, compilation.kernels)
        written = library.launch(kernel, list(map(torch_ir.to_builtin, arguments)))
        ir.Operation.create("func.return", [], [torch_ir.from_builtin(written, result)])
        terminator.erase()
        torch_ir.update_function_type(function)
    interface = Interface(tuple(inputs), (output,))
    return build(Program(kernel.dispatch.name, interface, to_bytecode(module)), compilation)
