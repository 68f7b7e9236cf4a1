"""Compiles generated kernels that no torch graph stands behind."""

from collections.abc import Callable, Sequence

from iree.compiler import ir

from stridewise.core.artifact import ENTRY_POINT, Artifact, Interface
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import Target
from stridewise.core.weights import Weights
from stridewise.passes.cache import cache_key, cached
from stridewise.passes.compiler.child import iree_version
from stridewise.passes.compiler.driver import build
from stridewise.passes.frontend.program import Program
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ir.modules import parse_module, to_bytecode
from stridewise.passes.targets.registry import backend_for
from stridewise.passes.transforms.base import Compilation


def program_of(
    name: str,
    interface: Interface,
    emit: Callable[[ir.Operation, list[ir.Value]], Sequence[ir.Value]],
    weights: Weights | None = None,
) -> Program:
    """Build a program whose body `emit` writes. It gets the module and the arguments."""
    module = parse_module(f"func.func @{ENTRY_POINT}() {{ return }}")
    (function,) = torch_ir.functions(module.operation)
    terminator, body = torch_ir.terminator_of(function), torch_ir.body_of(function)
    with module.context, torch_ir.before(terminator):
        kinds = [torch_ir.tensor_type(spec.memory_shape, spec.dtype) for spec in interface.inputs]
        arguments = [body.add_argument(kind.in_mlir, function.location) for kind in kinds]
        torch_ir.set_types(function, arguments, kinds)
        ir.Operation.create("func.return", [], list(emit(module.operation, arguments)))
        terminator.erase()
        torch_ir.update_function_type(function)
    return Program(name, interface, to_bytecode(module), traced=True, weights=weights)


def compile_launches(
    name: str,
    inputs: Sequence[TensorSpec],
    output: TensorSpec,
    target: Target,
    launch: Callable[[KernelLibrary, list[ir.Value]], Sequence[ir.Value]],
    weights: Weights | None = None,
) -> Artifact:
    """Compile the launches that `launch` emits, which take the inputs to the output."""

    def emit(module: ir.Operation, arguments: list[ir.Value]) -> list[ir.Value]:
        (written,) = launch(KernelLibrary(module, target), [*map(torch_ir.to_builtin, arguments)])
        kind = torch_ir.tensor_type(output.memory_shape, output.dtype)
        return [torch_ir.from_builtin(written, kind)]

    program = program_of(name, Interface(tuple(inputs), (output,)), emit, weights)
    return build(program, Compilation(target), passes=())


def compile_probes(target: Target) -> list[Artifact]:
    """Return the target's compiled probes, the microbenchmarks that measure a device's limits."""
    return [_compile_probe(kernel, target) for kernel in backend_for(target).probes()]


def _compile_probe(kernel: Launch, target: Target) -> Artifact:
    name, (*inputs, output) = kernel.dispatch.name, kernel.dispatch.operands

    def launch(library: KernelLibrary, operands: list[ir.Value]) -> list[ir.Value]:
        return library.launch(kernel, operands)

    key = cache_key(name.encode(), target, iree_version())
    return cached(key, lambda: compile_launches(name, inputs, output, target, launch))
