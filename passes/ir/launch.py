"""Generated kernels as executables in a module, and their launches."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, tensor

from stridewise.errors import InvalidValueError
from stridewise.passes.artifact import Dispatch, Need, needs_to_fit
from stridewise.passes.ir.builder import STORAGE_TYPES, Buffer, Numbers
from stridewise.passes.ir.index import UNBOUNDED, Index, IndexMath, ceil_div
from stridewise.passes.ir.modules import (
    add_needs,
    children,
    from_attribute,
    region_of_new,
    to_attribute,
)
from stridewise.passes.ir.torch_ir import body_of, builtin_size, builtin_type, changing_sizes
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.targets import GpuTarget, Target
from stridewise.serialization import from_json, to_json
from stridewise.sizes import Size, Symbol, compared_in, is_fixed, sizes_in, symbols_in

# In a spec's shape, a size that only its buffer's length gives.
ANY_SIZE = -1

_COUNT_BY_IREE = "iree_tensor_ext.dispatch.workgroup_count_from_slice"
_DESCRIPTION, _TARGET = "stridewise.dispatch", "stridewise.target"
_GRID, _NUMBERS = "stridewise.grid", "stridewise.numbers"
# A `Part` starts on a multiple of this, and is passed as the count of them.
PART_ALIGNMENT = 64


@dataclass(frozen=True)
class Loops:
    """A kernel that is written out in full. `emit` takes flat buffers, and the numbers."""

    # Along each axis of the grid. With none, each launch says how many.
    workgroups: tuple[int, ...]
    translation: str
    emit: Callable[[list[Buffer], Numbers], None]
    # For each operand, the elements in one access. By default, one.
    widths: Sequence[int] = ()
    # Of the function, as text.
    attributes: Mapping[str, str] = field(default_factory=dict)
    # The type in which scalars that are indices are passed to it: this or i32.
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


def reshaped(value: ir.Value, spec: TensorSpec) -> ir.Value:
    sizes = _unknown_sizes(value), changing_sizes(spec.memory_shape)
    return flow.tensor_reshape(tensor_type(spec), value, *sizes)


def described_kernels(module: ir.Operation, target: Target) -> dict[str, Dispatch]:
    """Those of ours that a module holds, by symbol."""
    kernels = {}
    for op in children(module, "stream.executable"):
        if _DESCRIPTION in op.attributes:
            if (own := op.attributes[_TARGET].value) != target.name:
                raise InvalidValueError(f"the IR holds kernels for {own}, not for {target.name}")
            dispatch = from_json(Dispatch, to_json(from_attribute(op.attributes[_DESCRIPTION])))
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


def grid_of(executable: ir.Operation) -> tuple[int, ...] | None:
    """None where IREE chooses it."""
    attributes = executable.attributes
    return from_attribute(attributes[_GRID]) if _GRID in attributes else None


def numbers_of(launch: ir.Operation) -> tuple[int, ...] | None:
    """The 32-bit integers that it passes. None if it passes anything else."""
    return from_attribute(launch.attributes[_NUMBERS]) if _NUMBERS in launch.attributes else None


@dataclass(frozen=True)
class Definition:
    """All that a kernel's code follows from, given the target."""

    kernel: Launch
    # The operands that it is given. It creates the others.
    given: int
    parts: tuple[int, ...]
    # The types of a start for each of `parts`, any counts of elements, and then the scalars.
    numbers: tuple[str, ...]
    symbols: tuple[Symbol, ...]

    @functools.cached_property
    def digest(self) -> str:
        kernel = self.kernel
        facts = kernel.identity, kernel.dispatch, self.given, self.parts, self.numbers, self.symbols
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @property
    def name(self) -> str:
        return self.kernel.dispatch.name + f"_{self.digest[:8]}" * bool(self.kernel.identity)

    @property
    def grid(self) -> tuple[int, ...] | None:
        body = self.kernel.body
        return (*body.workgroups, 1, 1)[:3] if isinstance(body, Loops) and body.workgroups else None

    def declare(self) -> ir.Operation:
        """An executable with no code yet."""
        index, name, grid = ir.IndexType.get(), self.name, self.grid
        facts = {"sym_name": name, "sym_visibility": "private"} | ({_GRID: grid} if grid else {})
        attributes = {key: to_attribute(value) for key, value in facts.items()}
        with ir.InsertionPoint(inside := region_of_new("stream.executable", attributes)):
            export = {
                "sym_name": to_attribute(name),
                "function_ref": ir.FlatSymbolRefAttr.get(name),
            }
            loops = isinstance(self.kernel.body, Loops)
            passed = sum(not is_fixed(count) for count in grid) if grid else int(loops)
            block = region_of_new("stream.executable.export", export, [index] * passed)
            with ir.InsertionPoint(block):
                workload = iter(block.arguments)
                if grid:
                    counts = [builtin_size(n) if is_fixed(n) else next(workload) for n in grid]
                elif loops:
                    counts = [*workload, builtin_size(1), builtin_size(1)]
                else:
                    counts = list(ir.Operation.create(_COUNT_BY_IREE, [index] * 3).results)
                ir.Operation.create("stream.return", [], counts)
            ir.Operation.create("stream.executable.end")
        return inside.owner.operation

    def define(self, executable: ir.Operation) -> None:
        with ir.InsertionPoint.at_block_terminator(executable.regions[0].blocks[0]):
            code = region_of_new("builtin.module", {})
        with ir.InsertionPoint(code), ir.Location.unknown():
            _define_function(self)


class KernelLibrary:
    """Adds each distinct kernel to `module` once.

    `tuned` and `layer` are said of the schedules that follow. With `defer`, a kernel is only
    declared, and that gets what defines it.
    """

    def __init__(
        self,
        module: ir.Operation,
        target: Target,
        defer: Callable[[Definition], None] | None = None,
    ) -> None:
        self.target, self.tuned, self._defer = target, False, defer
        self.layer: str | None = None
        self._module, self._names = module, {*described_kernels(module, target)}

    def require(self, need: Need) -> None:
        add_needs(self._module, [need])

    def launch(
        self,
        kernel: Launch,
        operands: Sequence[ir.Value | Part],
        scalars: Sequence[ir.Value | int] = (),
        sizes: Sequence[ir.Value] = (),
        workgroups: ir.Value | None = None,
    ) -> list[ir.Value]:
        """The tensors that it writes: in place where `operands` goes that far, and otherwise new.

        A scalar is an int, an index or an f32. `sizes` has each `ANY_SIZE` of the new tensors.
        """
        specs, index, body = kernel.dispatch.operands, ir.IndexType.get(), kernel.body
        tensors = [each.tensor if isinstance(each, Part) else each for each in operands]
        starts = {at: each.start for at, each in enumerate(operands) if isinstance(each, Part)}
        shapes, given = list(map(_unknown_sizes, tensors)), iter(sizes)
        for spec in specs[len(tensors) :]:
            unknown = (n for n in spec.memory_shape if n == ANY_SIZE or isinstance(n, Size))
            shapes.append([next(given) if n == ANY_SIZE else builtin_size(n) for n in unknown])
        counts = map(_elements, specs, shapes) if _has_any_size(specs) else ()
        symbols = tuple(symbols_in((kernel.identity, specs)))
        if isinstance(self.target, GpuTarget):
            parts = (part for n in sizes_in((kernel.identity, specs)) for part in compared_in(n))
            needs = needs_to_fit(parts, 32, "a GPU's indices would overflow", widens=False)
            add_needs(self._module, needs)
        numbers = [*(start // PART_ALIGNMENT for start in starts.values()), *counts, *scalars]
        values = [_passed(n, body) for n in (*numbers, *(symbol.size for symbol in symbols))]
        kinds = tuple(str(value.type) for value in values[: len(numbers)])
        definition = Definition(kernel, len(tensors), tuple(starts), kinds, symbols)
        if (name := definition.name) not in self._names:
            self._add(definition)
        written = range(len(specs))[-kernel.dispatch.written :]
        ties = [ir.IntegerAttr.get(index, at if at < len(tensors) else -1) for at in written]
        op = flow.DispatchOp(
            [tensors[at].type if at < len(tensors) else tensor_type(specs[at]) for at in written],
            changing_sizes(definition.grid or ()) if workgroups is None else [workgroups],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
            [*tensors, *values],
            [*chain(*shapes[: len(tensors)])],
            [*chain(*shapes[written[0] :])],
            tied_operands=ir.ArrayAttr.get(ties),
        )
        if workgroups is None and not any(isinstance(n, ir.Value) for n in numbers):
            op.attributes[_NUMBERS] = to_attribute([*numbers, *(s.size for s in symbols)])
        return list(op.results)

    def _add(self, definition: Definition) -> None:
        self._names.add(name := definition.name)
        dispatch = definition.kernel.dispatch
        described = replace(dispatch, name=name)
        if dispatch.schedule:
            described = replace(described, tuned=self.tuned, layer=self.layer)
        if _has_any_size(dispatch.operands):
            described = replace(described, operands=())
        with ir.InsertionPoint.at_block_begin(body_of(self._module)), ir.Location.unknown():
            executable = definition.declare()
        executable.attributes[_TARGET] = to_attribute(self.target.name)
        executable.attributes[_DESCRIPTION] = to_attribute(to_json(described))
        if self._defer:
            self._defer(definition)
        else:
            definition.define(executable)


def _has_any_size(specs: Sequence[TensorSpec]) -> bool:
    return any(ANY_SIZE in spec.shape for spec in specs)


def _passed(number: ir.Value | int, body: Loops | Structured) -> ir.Value:
    if not isinstance(number, ir.Value):
        return builtin_size(number, ir.IntegerType.get_signless(32))
    narrows = isinstance(body, Loops) and body.integer != "index" == str(number.type)
    return arith.index_cast(ir.IntegerType.get_signless(32), number) if narrows else number


def _unknown_sizes(value: ir.Value) -> list[ir.Value]:
    kind = value.type
    return [tensor.dim(value, builtin_size(a)) for a in range(kind.rank) if kind.is_dynamic_dim(a)]


def _elements(spec: TensorSpec, unknown: Sequence[ir.Value]) -> ir.Value:
    known = arith.constant(ir.IndexType.get(), abs(spec.elements))
    return functools.reduce(arith.muli, unknown, known)


def _define_function(definition: Definition) -> None:
    kernel, name, given = definition.kernel, definition.name, definition.given
    specs, body, binding = kernel.dispatch.operands, kernel.body, ir.Type.parse("!stream.binding")
    numbers = map(ir.Type.parse, (*definition.numbers, *["i32"] * len(definition.symbols)))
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
            passed = [each for each in block.arguments if each.type != binding]
            symbols = dict(zip(definition.symbols, passed[len(definition.numbers) :]))
            math, rest = IndexMath(symbols), iter(passed[: len(definition.numbers)])
            starts = {at: math.from_index(next(rest), 2**31) for at in definition.parts}
            buffers = []
            for at, (spec, width) in enumerate(zip(specs, body.widths or [1] * len(specs))):
                count: Index = ceil_div(spec.elements, width)
                count = math.from_index(next(rest), UNBOUNDED) if _has_any_size(specs) else count
                start = math.value(starts.get(at, 0) * PART_ALIGNMENT)
                length = count if isinstance(count, int) else math.value(count)
                buffers.append(_subspan(bindings[at], spec, width, start, length))
            body.emit(buffers, Numbers(list(rest), symbols))
        else:
            body.emit(bindings)
        ir.Operation.create("func.return")


def _subspan(
    binding: ir.Value, spec: TensorSpec, width: int, start: ir.Value, length: ir.Value | int
) -> Buffer:
    element = STORAGE_TYPES[spec.dtype]
    # SPIR-V cannot load a vector from an array of scalars.
    access = f"vector<{width}x{element}>" if width > 1 else element
    fixed = isinstance(length, int)
    kind = ir.Type.parse(f"memref<{length if fixed else '?'}x{access}>")
    operands = [binding, start] if fixed else [binding, start, length]
    return Buffer(
        ir.Operation.create("stream.binding.subspan", [kind], operands).result, spec.dtype, width
    )
