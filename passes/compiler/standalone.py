"""Compiles generated kernels that no torch graph stands behind."""

from collections.abc import Callable, Sequence

from iree.compiler import ir

from stridewise.passes.artifact import ENTRY_POINT, Artifact, Interface
from stridewise.passes.compiler.cache import cache_key, cached
from stridewise.passes.compiler.child import iree_version
from stridewise.passes.compiler.driver import build
from stridewise.passes.export.program import Program, parse_module, to_bytecode
from stridewise.passes.kernels.builder import Value
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary
from stridewise.passes.kernels.probes import probe_kernels
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import Target
from stridewise.passes.transforms import torch_ir
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.externalize_buffers import ExternalizeBuffers


def compile_launches(
    name: str,
    inputs: Sequence[TensorSpec],
    output: TensorSpec,
    target: Target,
    launch: Callable[[KernelLibrary, list[Value]], Value],
) -> Artifact:
    """`launch` emits whatever takes the inputs to the output."""
    compilation = Compilation(target)
    module = parse_module(f"func.func @{ENTRY_POINT}() {{ return }}")
    (function,) = torch_ir.functions(module.operation)
    terminator = torch_ir.terminator_of(function)
    with module.context, torch_ir.before(terminator):
        *kinds, result = (torch_ir.tensor_type(s.memory_shape, s.dtype) for s in (*inputs, output))
        arguments = [torch_ir.body_of(function).add_argument(k, function.location) for k in kinds]
        library = KernelLibrary(module.operation, target, compilation.kernels)
        written = launch(library, list(map(torch_ir.to_builtin, arguments)))
        ir.Operation.create("func.return", [], [torch_ir.from_builtin(written, result)])
        terminator.erase()
        torch_ir.update_function_type(function)
    program = Program(name, Interface(tuple(inputs), (output,)), to_bytecode(module))
    return build(program, compilation, passes=[ExternalizeBuffers()])


def compile_probes(target: Target) -> list[Artifact]:
    return [_compile_probe(kernel, target) for kernel in probe_kernels(target)]


def _compile_probe(kernel: KernelDefinition, target: Target) -> Artifact:
    name, (*inputs, output) = kernel.dispatch.name, kernel.dispatch.operands
    return cached(
        cache_key(name.encode(), target, iree_version()),
        lambda: compile_launches(
            name, inputs, output, target, lambda library, operands: library.launch(kernel, operands)
        ),
    )
