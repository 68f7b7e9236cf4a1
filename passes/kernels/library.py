"""Generated kernels as executables in a module, and their launches."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, flow

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import STORAGE_TYPES, Buffer, Value
from stridewise.passes.kernels.index import ceil_div
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import Target

_COUNT_BY_IREE = "iree_tensor_ext.dispatch.workgroup_count_from_slice"
_ELEMENT_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Loops:
    """A kernel that is written out in full, on flat buffers."""

    workgroups: tuple[int, ...]
    translation: str
    emit: Callable[[list[Buffer]], None]
    # For each operand, the elements in one access. By default, one.
    widths: Sequence[int] = ()
    # Of the function, as text.
    attributes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Structured:
    """A kernel of tensor ops on its bindings, which IREE tiles and distributes."""

    emit: Callable[[list[Value]], None]


@dataclass(frozen=True)
class KernelDefinition:
    """A kernel that reads all of `dispatch.operands` but the last, which it writes.

    Definitions with equal `identity` emit the same code.
    """

    identity: Hashable
    dispatch: Dispatch
    body: Loops | Structured


@dataclass(frozen=True)
class Part:
    """On a CPU, an operand may be the part of a tensor from the byte `start` on."""

    tensor: Value
    start: int


def flat_spec(name: str, elements: int, dtype: str = "float32") -> TensorSpec:
    return TensorSpec(name, (elements,), dtype, (0,))


def tensor_type(spec: TensorSpec) -> ir.Type:
    return ir.RankedTensorType.get(spec.memory_shape, ir.Type.parse(_ELEMENT_TYPES[spec.dtype]))


class KernelLibrary:
    """Adds each distinct kernel to `module` once, and describes it in `described`."""

    def __init__(self, module: ir.Operation, target: Target, described: dict[str, Dispatch]):
        self.target = target
        self._body = module.regions[0].blocks[0]
        self._described = described

    def launch(self, kernel: KernelDefinition, operands: Sequence[Value | Part]) -> Value:
        starts = {at: each.start for at, each in enumerate(operands) if isinstance(each, Part)}
        digest = hashlib.sha256(repr(kernel.identity).encode()).hexdigest()[:8]
        name = f"{kernel.dispatch.name}_{digest}"
        if name not in self._described:
            self._described[name] = replace(kernel.dispatch, name=name)
            with ir.InsertionPoint.at_block_begin(self._body), ir.Location.unknown():
                _define(name, kernel, list(starts))
        entry = ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])])
        result = tensor_type(kernel.dispatch.operands[-1])
        untied = ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), -1)])
        arguments = [each.tensor if isinstance(each, Part) else each for each in operands]
        arguments += [arith.constant(ir.IndexType.get(), start) for start in starts.values()]
        return flow.DispatchOp([result], [], entry, arguments, [], [], tied_operands=untied).result


def _define(name: str, kernel: KernelDefinition, parts: Sequence[int]) -> None:
    """`parts` has the positions of the operands that come with a start."""
    index, symbol = ir.IndexType.get(), ir.StringAttr.get(name)
    attributes = {"sym_name": symbol, "sym_visibility": ir.StringAttr.get("private")}
    with ir.InsertionPoint(_region("stream.executable", attributes)):
        export = {"sym_name": symbol, "function_ref": ir.FlatSymbolRefAttr.get(name)}
        with ir.InsertionPoint(_region("stream.executable.export", export)):
            if isinstance(kernel.body, Loops):
                sizes = (*kernel.body.workgroups, 1, 1)[:3]
                counts = [arith.constant(index, count) for count in sizes]
            else:
                counts = list(ir.Operation.create(_COUNT_BY_IREE, [index] * 3).results)
            ir.Operation.create("stream.return", [], counts)
        with ir.InsertionPoint(_region("builtin.module", {})):
            _define_function(symbol, kernel, parts)
        ir.Operation.create("stream.executable.end")


def _define_function(symbol: ir.Attribute, kernel: KernelDefinition, parts: Sequence[int]) -> None:
    specs = kernel.dispatch.operands
    binding, index = ir.Type.parse("!stream.binding"), ir.IndexType.get()
    inputs = len(specs) - 1
    parameters = [*[binding] * inputs, *[index] * len(parts), binding]
    attributes = {
        "sym_name": symbol,
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(parameters, [])),
    }
    if isinstance(kernel.body, Loops):
        translation = f"#iree_codegen.translation_info<{kernel.body.translation}>"
        attributes["translation_info"] = ir.Attribute.parse(translation)
        attributes |= {k: ir.Attribute.parse(text) for k, text in kernel.body.attributes.items()}
    if kernel.dispatch.schedule:
        attributes["stridewise.schedule"] = ir.StringAttr.get(kernel.dispatch.schedule)
    block = _region("func.func", attributes, parameters)
    with ir.InsertionPoint(block):
        *arguments, result = block.arguments
        bindings = [*arguments[:inputs], result]
        if isinstance(kernel.body, Loops):
            widths = kernel.body.widths or [1] * len(specs)
            starts, zero = dict(zip(parts, arguments[inputs:])), arith.constant(index, 0)
            offsets = [starts.get(position, zero) for position in range(len(specs))]
            kernel.body.emit(list(map(_subspan, bindings, specs, widths, offsets)))
        else:
            kernel.body.emit(bindings)
        ir.Operation.create("func.return")


def _subspan(binding: Value, spec: TensorSpec, width: int, start: Value) -> Buffer:
    element = STORAGE_TYPES[spec.dtype]
    # SPIR-V cannot load a vector from an array of scalars.
    access = f"vector<{width}x{element}>" if width > 1 else element
    kind = ir.Type.parse(f"memref<{ceil_div(spec.elements, width)}x{access}>")
    subspan = ir.Operation.create("stream.binding.subspan", [kind], [binding, start])
    return Buffer(subspan.result, spec.dtype, width)


def _region(
    name: str, attributes: dict[str, ir.Attribute], arguments: Sequence[ir.Type] = ()
) -> ir.Block:
    op = ir.Operation.create(name, attributes=attributes, regions=1)
    return op.regions[0].blocks.append(*arguments)
