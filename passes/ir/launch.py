"""Adds generated kernels to a module as executables, and emits their launches."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from iree.compiler import ir
from iree.compiler.dialects import flow, tensor

from stridewise.core.artifact import Dispatch, Guard, guards_to_fit
from stridewise.core.dtypes import F32, DType
from stridewise.core.serialization import from_json, to_json
from stridewise.core.sizes import Symbol, compared_in, is_static, sizes_in, symbols_in
from stridewise.core.spec import TensorSpec, dense
from stridewise.core.targets import Target
from stridewise.errors import InvalidValueError
from stridewise.passes.ir.builder import Buffer, Numbers, storage_type
from stridewise.passes.ir.index import IndexMath, ceil_div
from stridewise.passes.ir.modules import (
    add_guards,
    children,
    from_attribute,
    region_of_new,
    to_attribute,
)
from stridewise.passes.ir.torch_ir import body_of, builtin_size, builtin_type, dynamic_sizes

_DESCRIPTION, _TARGET = "stridewise.dispatch", "stridewise.target"
_GRID, _NUMBERS = "stridewise.grid", "stridewise.numbers"
# A `Part` starts at a multiple of this many bytes, and its start is passed in these units.
PART_ALIGNMENT = 64


@dataclass(frozen=True)
class Loops:
    """A kernel's grid and body. `emit` writes the body, given flat buffers and the `Numbers`."""

    # The number of workgroups along each axis of the grid.
    workgroups: tuple[int, ...]
    translation: str
    emit: Callable[[list[Buffer], Numbers], None]
    # For each operand, the elements in one access. By default, one.
    widths: Sequence[int] = ()
    # More attributes for the kernel's function, as MLIR text.
    attributes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    """A kernel on `dispatch.operands`. Equal names and identities mean the same code."""

    identity: Hashable
    dispatch: Dispatch
    body: Loops


@dataclass(frozen=True)
class Part:
    """An operand that is the part of a tensor from the byte `start` on. Only CPUs take one."""

    tensor: ir.Value
    start: int


def flat_spec(name: str, elements: int, dtype: DType = F32) -> TensorSpec:
    """Return the spec of a one-dimensional tensor."""
    return dense(name, (elements,), dtype)


def tensor_type(spec: TensorSpec) -> ir.Type:
    """Return the builtin tensor type of a spec, with its axes in memory order."""
    return builtin_type(spec.memory_shape, spec.dtype)


def reshaped(value: ir.Value, spec: TensorSpec) -> ir.Value:
    """Emit a reshape of a builtin tensor to the spec's memory shape. It moves no data."""
    sizes = _unknown_sizes(value), dynamic_sizes(spec.memory_shape)
    return flow.tensor_reshape(tensor_type(spec), value, *sizes)


def described_kernels(module: ir.Operation, target: Target) -> dict[str, Dispatch]:
    """Return the description of each generated kernel in a module, by symbol name.

    It raises if one was generated for another target.
    """
    kernels = {}
    for op in children(module, "stream.executable"):
        if _DESCRIPTION in op.attributes:
            if (own := op.attributes[_TARGET].value) != target.name:
                raise InvalidValueError(f"the IR holds kernels for {own}, not for {target.name}")
            dispatch = from_json(Dispatch, to_json(from_attribute(op.attributes[_DESCRIPTION])))
            grid = from_attribute(op.attributes[_GRID]) if _GRID in op.attributes else ()
            kernels[dispatch.name] = replace(dispatch, grid=grid)
    return kernels


def numbers_of(launch: ir.Operation) -> tuple[int, ...] | None:
    """Return the 32-bit integers that a launch op passes, or None if it is not one of ours."""
    return from_attribute(launch.attributes[_NUMBERS]) if _NUMBERS in launch.attributes else None


@dataclass(frozen=True)
class Definition:
    """Everything that determines a kernel's code, given the target."""

    kernel: Launch
    # How many operands the kernel is given. It creates the others.
    given: int
    # The positions of the operands that are a `Part`.
    parts: tuple[int, ...]
    # How many i32 arguments come before the symbols: a start for each of `parts`, then the scalars.
    numbers: int
    symbols: tuple[Symbol, ...]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of everything that determines the code."""
        kernel = self.kernel
        facts = kernel.identity, kernel.dispatch, self.given, self.parts, self.numbers, self.symbols
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @property
    def name(self) -> str:
        """The symbol: the dispatch's name, and part of the digest if the kernel has an identity."""
        return self.kernel.dispatch.name + f"_{self.digest[:8]}" * bool(self.kernel.identity)

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of workgroups along x, y and z."""
        return (*self.kernel.body.workgroups, 1, 1)[:3]

    def declare(self) -> ir.Operation:
        """Emit the kernel's `stream.executable`, with its grid but no code yet."""
        facts = {"sym_name": self.name, "sym_visibility": "private", _GRID: self.grid}
        attributes = {key: to_attribute(value) for key, value in facts.items()}
        with ir.InsertionPoint(inside := region_of_new("stream.executable", attributes)):
            function = ir.FlatSymbolRefAttr.get(self.name)
            export = {"sym_name": attributes["sym_name"], "function_ref": function}
            passed = [ir.IndexType.get() for count in self.grid if not is_static(count)]
            block = region_of_new("stream.executable.export", export, passed)
            with ir.InsertionPoint(block):
                workload = iter(block.arguments)
                counts = [builtin_size(n) if is_static(n) else next(workload) for n in self.grid]
                ir.Operation.create("stream.return", [], counts)
            ir.Operation.create("stream.executable.end")
        return inside.owner.operation

    def define(self, executable: ir.Operation) -> None:
        """Emit the kernel's code into the executable that `declare` made."""
        with ir.InsertionPoint.at_block_terminator(executable.regions[0].blocks[0]):
            code = region_of_new("builtin.module", {})
        with ir.InsertionPoint(code), ir.Location.unknown():
            _define_function(self)


class KernelLibrary:
    """Emits launches, and adds each distinct kernel to `module` once.

    `tuned` and `layer` are recorded on each scheduled kernel that is added while they are set. With
    `defer`, a kernel is only declared, and `defer` is called with its definition.
    """

    def __init__(
        self,
        module: ir.Operation,
        target: Target,
        defer: Callable[[Definition], None] | None = None,
    ) -> None:
        self.target, self.tuned, self._defer = target, False, defer
        self.layer: str | None = None
        self._launched: dict[Hashable, list[ir.Value]] = {}
        self._module, self._names = module, {*described_kernels(module, target)}

    def once(self, key: Hashable, emit: Callable[[], list[ir.Value]]) -> list[ir.Value]:
        """Return what `emit` launches, unless an earlier op has launched it under this key."""
        if key not in self._launched:
            self._launched[key] = emit()
        return self._launched[key]

    def require(self, guard: Guard) -> None:
        """Add a guard that every call's dynamic sizes must meet."""
        add_guards(self._module, [guard])

    def launch(
        self, kernel: Launch, operands: Sequence[ir.Value | Part], scalars: Sequence[int] = ()
    ) -> list[ir.Value]:
        """Emit a launch, and return the tensors that it writes.

        Those that `operands` includes are updated in place, and the others are new.
        """
        specs, index = kernel.dispatch.operands, ir.IndexType.get()
        tensors = [each.tensor if isinstance(each, Part) else each for each in operands]
        starts = {at: each.start for at, each in enumerate(operands) if isinstance(each, Part)}
        shapes = list(map(_unknown_sizes, tensors))
        shapes += [dynamic_sizes(spec.memory_shape) for spec in specs[len(tensors) :]]
        symbols = tuple(symbols_in((kernel.identity, specs)))
        if (bits := self.target.index_bits) < 64:
            parts = (part for n in sizes_in((kernel.identity, specs)) for part in compared_in(n))
            guards = guards_to_fit(parts, bits, "a GPU's indices would overflow", widens=False)
            add_guards(self._module, guards)
        numbers = [*(start // PART_ALIGNMENT for start in starts.values()), *scalars]
        definition = Definition(kernel, len(tensors), tuple(starts), len(numbers), symbols)
        numbers += [symbol.size for symbol in symbols]
        if (name := definition.name) not in self._names:
            self._add(definition)
        written = range(len(specs))[-kernel.dispatch.written :]
        ties = [ir.IntegerAttr.get(index, at if at < len(tensors) else -1) for at in written]
        op = flow.DispatchOp(
            [tensors[at].type if at < len(tensors) else tensor_type(specs[at]) for at in written],
            dynamic_sizes(definition.grid),
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([name, name])]),
            [*tensors, *(builtin_size(n, ir.IntegerType.get_signless(32)) for n in numbers)],
            [*chain(*shapes[: len(tensors)])],
            [*chain(*shapes[written[0] :])],
            tied_operands=ir.ArrayAttr.get(ties),
        )
        op.attributes[_NUMBERS] = to_attribute(numbers)
        return list(op.results)

    def _add(self, definition: Definition) -> None:
        self._names.add(name := definition.name)
        dispatch = definition.kernel.dispatch
        described = replace(dispatch, name=name)
        if dispatch.schedule:
            described = replace(described, tuned=self.tuned, layer=self.layer)
        with ir.InsertionPoint.at_block_begin(body_of(self._module)), ir.Location.unknown():
            executable = definition.declare()
        executable.attributes[_TARGET] = to_attribute(self.target.name)
        executable.attributes[_DESCRIPTION] = to_attribute(to_json(described))
        if self._defer:
            self._defer(definition)
        else:
            definition.define(executable)


def _unknown_sizes(value: ir.Value) -> list[ir.Value]:
    kind = value.type
    return [tensor.dim(value, builtin_size(a)) for a in range(kind.rank) if kind.is_dynamic_dim(a)]


def _define_function(definition: Definition) -> None:
    """Emit a kernel's function. It takes the given operands, the numbers, then new tensors."""
    kernel, name, given = definition.kernel, definition.name, definition.given
    specs, body, binding = kernel.dispatch.operands, kernel.body, ir.Type.parse("!stream.binding")
    numbers = [ir.IntegerType.get_signless(32)] * (definition.numbers + len(definition.symbols))
    parameters = [*[binding] * given, *numbers, *[binding] * (len(specs) - given)]
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(parameters, [])),
    }
    texts = {"translation_info": f"#iree_codegen.translation_info<{body.translation}>"}
    attributes |= {key: ir.Attribute.parse(t) for key, t in {**texts, **body.attributes}.items()}
    if kernel.dispatch.schedule:
        attributes["stridewise.schedule"] = ir.StringAttr.get(kernel.dispatch.schedule)
    with ir.InsertionPoint(block := region_of_new("func.func", attributes, parameters)):
        bindings = [each for each in block.arguments if each.type == binding]
        passed = [each for each in block.arguments if each.type != binding]
        symbols = dict(zip(definition.symbols, passed[definition.numbers :]))
        math, rest = IndexMath(symbols), iter(passed[: definition.numbers])
        starts = {at: math.from_index(next(rest), 2**31) for at in definition.parts}
        buffers = []
        for at, (spec, width) in enumerate(zip(specs, body.widths or [1] * len(specs))):
            count = ceil_div(spec.elements, width)
            start = math.value(starts.get(at, 0) * PART_ALIGNMENT)
            length = count if is_static(count) else math.value(count)
            buffers.append(_subspan(bindings[at], spec, width, start, length))
        body.emit(buffers, Numbers(list(rest), symbols))
        ir.Operation.create("func.return")


def _subspan(
    binding: ir.Value, spec: TensorSpec, width: int, start: ir.Value, length: ir.Value | int
) -> Buffer:
    element = storage_type(spec.dtype)
    # SPIR-V cannot load a vector from an array of scalars.
    access = f"vector<{width}x{element}>" if width > 1 else element
    static = isinstance(length, int)
    kind = ir.Type.parse(f"memref<{length if static else '?'}x{access}>")
    operands = [binding, start] if static else [binding, start, length]
    subspan = ir.Operation.create("stream.binding.subspan", [kind], operands)
    return Buffer(subspan.result, spec.dtype, width)
