"""Compiles generated kernels that no torch graph stands behind."""

from collections.abc import Callable, Sequence

from iree.compiler import ir

from stridewise.passes.artifact import ENTRY_POINT, Artifact, Interface
from stridewise.passes.backends.registry import backend_for
from stridewise.passes.cache import cache_key, cached
from stridewise.passes.compiler.child import iree_version
from stridewise.passes.compiler.driver import build
from stridewise.passes.export.program import Program
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ir.modules import parse_module, to_bytecode
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import Target
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.externalize_buffers import ExternalizeBuffers
from stridewise.passes.weights import Weights


def compile_launches(
    name: str,
    inputs: Sequence[TensorSpec],
    output: TensorSpec,
    target: Target,
    launch: Callable[[KernelLibrary, list[ir.Value]], Sequence[ir.Value]],
    weights: Weights | None = None,
) -> Artifact:
    """`launch` emits whatever takes the inputs to the output."""
    module = parse_module(f"func.func @{ENTRY_POINT}() {{ return }}")
    (function,) = torch_ir.functions(module.operation)
    terminator = torch_ir.terminator_of(function)
    with module.context, torch_ir.before(terminator):
        *kinds, result = (torch_ir.tensor_type(s.memory_shape, s.dtype) for s in (*inputs, output))
        body = torch_ir.body_of(function)
        arguments = [body.add_argument(kind.in_mlir, function.location) for kind in kinds]
        library = KernelLibrary(module.operation, target)
        (written,) = launch(library, list(map(torch_ir.to_builtin, arguments)))
        ir.Operation.create("func.return", [], [torch_ir.from_builtin(written, result)])
        terminator.erase()
        torch_ir.update_function_type(function)
    interface = Interface(tuple(inputs), (output,))
    program = Program(name, interface, to_bytecode(module), weights=weights)
    return build(program, Compilation(target), passes=[ExternalizeBuffers()])


def compile_probes(target: Target) -> list[Artifact]:
    return [_compile_probe(kernel, target) for kernel in backend_for(target).probes()]


def _compile_probe(kernel: Launch, target: Target) -> Artifact:
    name, (*inputs, output) = kernel.dispatch.name, kernel.dispatch.operands
    return cached(
        cache_key(name.encode(), target, iree_version()),
        lambda: compile_launches(
            name, inputs, output, target, lambda library, operands: library.launch(kernel, operands)
        ),
    )
