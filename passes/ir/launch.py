"""Generated kernels as executables in a module, and their launches."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, tensor

from stridewise.errors import InvalidValueError
from stridewise.passes.artifact import Dispatch
from stridewise.passes.ir.builder import STORAGE_TYPES, Buffer
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.modules import children, from_attribute, region_of_new, to_attribute
from stridewise.passes.ir.torch_ir import builtin_type
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import Target
from stridewise.serialization import from_json, to_json

# In a spec's shape, a size that is known only at the call.
ANY_SIZE = -1

_COUNT_BY_IREE = "iree_tensor_ext.dispatch.workgroup_count_from_slice"
_DESCRIPTION, _TARGET = "stridewise.dispatch", "stridewise.target"


@dataclass(frozen=True)
class Loops:
    """A kernel that is written out in full. `emit` takes flat buffers, and the scalars."""

    # Along each axis of the grid. With none, each launch says how many.
    workgroups: tuple[int, ...]
    translation: str
    emit: Callable[[list[Buffer], list[ir.Value]], None]
    # For each operand, the elements in one access. By default, one.
    widths: Sequence[int] = ()
    # Of the function, as text.
    attributes: Mapping[str, str] = field(default_factory=dict)
    # The type in which indices are passed to it.
    integer: str = "index"


@dataclass(frozen=True)
class Structured:
    """A kernel of tensor ops on its bindings, which IREE tiles and distributes."""

    emit: Callable[[list[ir.Value]], None]


@dataclass(frozen=True)
class Launch:
    """A kernel on `dispatch.operands`. Equal names and identities mean the same code."""

    identity: Hashable
    dispatch: Dispatch
    body: Loops | Structured


@dataclass(frozen=True)
class Part:
    """On a CPU, an operand may be the part of a tensor from the byte `start` on."""

    tensor: ir.Value
    start: int


def flat_spec(name: str, elements: int, dtype: str = "float32") -> TensorSpec:
    return TensorSpec(name, (elements,), dtype, (0,))


def tensor_type(spec: TensorSpec) -> ir.Type:
    unknown = ir.ShapedType.get_dynamic_size()
    return builtin_type([unknown if n == ANY_SIZE else n for n in spec.memory_shape], spec.dtype)


def described_kernels(module: ir.Operation, target: Target) -> dict[str, Dispatch]:
    """Those of ours that a module holds, by symbol."""
    kernels = {}
    for op in children(module, "stream.executable"):
        if _DESCRIPTION in op.attributes:
            if (own := op.attributes[_TARGET].value) != target.name:
                raise InvalidValueError(f"the IR holds kernels for {own}, not for {target.name}")
            dispatch = from_json(Dispatch, from_attribute(op.attributes[_DESCRIPTION]))
            kernels[dispatch.name] = dispatch
    return kernels


def has_structured_kernels(module: ir.Operation) -> bool:
    """Whether any is left to IREE's own pipelines."""
    inner = (
        code
        for op in children(module, "stream.executable")
        for code in children(op, "builtin.module")
    )
    return any(
        "translation_info" not in f.attributes for m in inner for f in children(m, "func.func")
    )


class KernelLibrary:
    """Adds each distinct kernel to `module` once. `tuned` is said of the schedules that follow."""

    def __init__(self, module: ir.Operation, target: Target) -> None:
        self.target, self.tuned = target, False
        self._body, self._names = module.regions[0].blocks[0], {*described_kernels(module, target)}

    def launch(
        self,
        kernel: Launch,
        operands: Sequence[ir.Value | Part],
        scalars: Sequence[ir.Value] = (),
        sizes: Sequence[ir.Value] = (),
        workgroups: ir.Value | None = None,
    ) -> list[ir.Value]:
        """The tensors that it writes: in place where `operands` goes that far, and otherwise new.

        A scalar is an index or an f32. `sizes` has the unknown ones of the new tensors, in order.
        """
        specs, index, body = kernel.dispatch.operands, ir.IndexType.get(), kernel.body
        tensors = [each.tensor if isinstance(each, Part) else each for each in operands]
        starts = {at: each.start for at, each in enumerate(operands) if isinstance(each, Part)}
        shapes, given = [], iter(sizes)
        for at, spec in enumerate(specs):
            axes = [axis for axis, size in enumerate(spec.memory_shape) if size == ANY_SIZE]
            shapes.append(
                [_dim(tensors[at], a) if at < len(tensors) else next(given) for a in axes]
            )
        numbers = [arith.constant(index, start) for start in starts.values()]
        numbers += [*map(_elements, specs, shapes), *scalars] if any(shapes) else scalars
        if isinstance(body, Loops) and (integer := ir.Type.parse(body.integer)) != index:
            numbers = [arith.index_cast(integer, n) if n.type == index else n for n in numbers]
        digest = "_" + hashlib.sha256(repr(kernel.identity).encode()).hexdigest()[:8]
        if (name := kernel.dispatch.name + digest * bool(kernel.identity)) not in self._names:
            self._names.add(name)
            with ir.InsertionPoint.at_block_begin(self._body), ir.Location.unknown():
                self._define(name, kernel, len(tensors), [*starts], [n.type for n in numbers])
        written = range(len(specs))[-kernel.dispatch.written :]
        ties = [ir.IntegerAttr.get(index, at if at < len(tensors) else -1) for at in written]
        op = flow.DispatchOp(
            [tensor_type(specs[at]) for at in written],
            [] if workgroups is None else [workgroups],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
            [*tensors, *numbers],
            [*chain(*shapes[: len(tensors)])],
            [*chain(*shapes[written[0] :])],
            tied_operands=ir.ArrayAttr.get(ties),
        )
        return list(op.results)

    def _define(
        self, name: str, kernel: Launch, given: int, parts: list[int], numbers: list[ir.Type]
    ) -> None:
        index, dispatch, body = ir.IndexType.get(), kernel.dispatch, kernel.body
        known = not any(ANY_SIZE in spec.shape for spec in dispatch.operands)
        described = replace(dispatch, name=name, tuned=self.tuned and bool(dispatch.schedule))
        facts = {"sym_name": name, "sym_visibility": "private", _TARGET: self.target.name}
        attributes = {key: to_attribute(value) for key, value in facts.items()}
        attributes[_DESCRIPTION] = to_attribute(
            to_json(described if known else replace(described, operands=()))
        )
        with ir.InsertionPoint(region_of_new("stream.executable", attributes)):
            export = {
                "sym_name": to_attribute(name),
                "function_ref": ir.FlatSymbolRefAttr.get(name),
            }
            workload = [index] * (isinstance(body, Loops) and not body.workgroups)
            grid = region_of_new("stream.executable.export", export, workload)
            with ir.InsertionPoint(grid):
                if isinstance(body, Loops):
                    fixed = (arith.constant(index, count) for count in (*body.workgroups, 1, 1))
                    counts = [*grid.arguments, *fixed][:3]
                else:
                    counts = list(ir.Operation.create(_COUNT_BY_IREE, [index] * 3).results)
                ir.Operation.create("stream.return", [], counts)
            with ir.InsertionPoint(region_of_new("builtin.module", {})):
                _define_function(name, kernel, given, parts, numbers)
            ir.Operation.create("stream.executable.end")


def _dim(value: ir.Value, axis: int) -> ir.Value:
    return tensor.dim(value, arith.constant(ir.IndexType.get(), axis))


def _elements(spec: TensorSpec, unknown: Sequence[ir.Value]) -> ir.Value:
    known = arith.constant(ir.IndexType.get(), abs(spec.elements))
    return functools.reduce(arith.muli, unknown, known)


def _define_function(
    name: str, kernel: Launch, given: int, parts: Sequence[int], numbers: Sequence[ir.Type]
) -> None:
    """`numbers`: a start for each of `parts`, any counts of elements, and then the scalars."""
    specs, body, binding = kernel.dispatch.operands, kernel.body, ir.Type.parse("!stream.binding")
    parameters = [*[binding] * given, *numbers, *[binding] * (len(specs) - given)]
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(parameters, [])),
    }
    if isinstance(body, Loops):
        translation = f"#iree_codegen.translation_info<{body.translation}>"
        attributes["translation_info"] = ir.Attribute.parse(translation)
        attributes |= {key: ir.Attribute.parse(text) for key, text in body.attributes.items()}
    if kernel.dispatch.schedule:
        attributes["stridewise.schedule"] = ir.StringAttr.get(kernel.dispatch.schedule)
    block = region_of_new("func.func", attributes, parameters)
    with ir.InsertionPoint(block):
        bindings = [each for each in block.arguments if each.type == binding]
        if isinstance(body, Loops):
            passed = (each for each in block.arguments if each.type != binding)
            starts, zero = dict(zip(parts, passed)), arith.constant(ir.IndexType.get(), 0)
            offsets = [starts.get(position, zero) for position in range(len(specs))]
            varies = any(ANY_SIZE in spec.shape for spec in specs)
            counts = [next(passed) if varies else None for _ in specs]
            widths = body.widths or [1] * len(specs)
            body.emit(list(map(_subspan, bindings, specs, widths, offsets, counts)), list(passed))
        else:
            body.emit(bindings)
        ir.Operation.create("func.return")


def _subspan(
    binding: ir.Value, spec: TensorSpec, width: int, start: ir.Value, count: ir.Value | None
) -> Buffer:
    element = STORAGE_TYPES[spec.dtype]
    # SPIR-V cannot load a vector from an array of scalars.
    access = f"vector<{width}x{element}>" if width > 1 else element
    length, operands = str(ceil_div(spec.elements, width)), [binding, start]
    if count is not None:
        length = "?"
        operands.append(
            count if count.type == start.type else arith.index_castui(start.type, count)
        )
    kind = ir.Type.parse(f"memref<{length}x{access}>")
    return Buffer(
        ir.Operation.create("stream.binding.subspan", [kind], operands).result, spec.dtype, width
    )
