"""Reads and writes the torch dialect, which has no Python bindings."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.core.dtypes import DTYPES, E4M3, E5M2, KERNEL_FLOATS, DType
from stridewise.core.permutation import Permutation
from stridewise.core.sizes import DynamicShapeError, Size, is_static, read_size
from stridewise.passes.ir.locations import place_of
from stridewise.passes.ir.modules import children, descendants, to_attribute
from stridewise.passes.ir.terms import from_text

# The element type of each dtype, as the torch dialect spells it.
ELEMENT_TYPES = {
    d: {"b": "i1", "u": f"ui{d.bits}", "i": f"s{d.short}"}.get(d.kind, d.short) for d in DTYPES
} | {E4M3: "f8E4M3FN", E5M2: "f8E5M2"}
LIST, LITERAL = "prim.ListConstruct", "vtensor.literal"
# Each of these ops takes a string: a key in the program's weights, the `repr` of a `Size`, or the
# term of a float that is computed from sizes.
WEIGHT, SIZE, FLOAT = "stridewise.weight", "stridewise.size", "stridewise.float"
FROZEN = LITERAL, WEIGHT
# A type has `?` for a dynamic size. This attribute spells out the full shapes of an op's results,
# or of a function's arguments.
SHAPES = "stridewise.shapes"

# Under value semantics, these ops change nothing if they keep the shape.
_ALIASES = (
    "aten.clone",
    "aten.alias",
    "aten.detach",
    "aten.contiguous",
    "aten.view",
    "aten.expand",
)
_DTYPES = {element: dtype for dtype, element in ELEMENT_TYPES.items()}
_TENSOR = re.compile(r"!torch\.vtensor<\[([\d,?]*)\],(\w+)>")


class TensorType(NamedTuple):
    """A torch tensor's shape and dtype. Unlike an MLIR type, it keeps dynamic sizes symbolic."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def in_mlir(self) -> ir.Type:
        """The `!torch.vtensor` type, with `?` for each dynamic size."""
        sizes = ",".join(str(size) if is_static(size) else "?" for size in self.shape)
        return ir.Type.parse(f"!torch.vtensor<[{sizes}],{ELEMENT_TYPES[self.dtype]}>")


@functools.lru_cache(maxsize=4096)
def _parsed(text: str, shape: str | None = None) -> TensorType | None:
    if not (found := _TENSOR.fullmatch(text)) or found[2] not in _DTYPES:
        return None
    sizes = shape.split() if shape else found[1].replace(",", " ").split()
    return None if "?" in sizes else TensorType(tuple(map(read_size, sizes)), _DTYPES[found[2]])


def _type_if_known(value: ir.Value) -> TensorType | None:
    if "?" not in (text := str(value.type)):
        return _parsed(text)
    if isinstance(value.owner, ir.Block):
        op, number = value.owner.owner, ir.BlockArgument(value).arg_number
    else:
        op, number = value.owner, ir.OpResult(value).result_number
    return _parsed(text, op.attributes[SHAPES][number].value) if SHAPES in op.attributes else None


def type_of(value: ir.Value) -> TensorType:
    """Return the shape and dtype of a value for which `is_tensor` holds."""
    found = _type_if_known(value)
    assert found, value.type
    return found


def is_tensor(value: ir.Value) -> bool:
    """Return whether this is a tensor of a known shape and of a dtype that we handle."""
    return _type_if_known(value) is not None


def same_type(a: ir.Value, b: ir.Value) -> bool:
    """Return whether two values have the same type, down to their dynamic sizes."""
    return bool(a.type == b.type) and _type_if_known(a) == _type_if_known(b)


def set_types(op: ir.Operation, values: Sequence[ir.Value], kinds: Sequence[object]) -> None:
    """Set the types of all of an op's results, or all its arguments, with their dynamic sizes.

    A value whose entry in `kinds` is no `TensorType` keeps its type.
    """
    shapes = [kind.shape if isinstance(kind, TensorType) else () for kind in kinds]
    for value, kind in zip(values, kinds):
        if isinstance(kind, TensorType):
            value.set_type(kind.in_mlir)
    if not all(is_static(*shape) for shape in shapes):
        op.attributes[SHAPES] = to_attribute([" ".join(map(repr, shape)) for shape in shapes])


def create(
    name: str,
    kinds: Sequence[TensorType | ir.Type],
    operands: Sequence[ir.Value],
    attributes: dict[str, ir.Attribute] | None = None,
) -> list[ir.Value]:
    """Emit an op of any dialect, and return its results."""
    types = [kind.in_mlir if isinstance(kind, TensorType) else kind for kind in kinds]
    op = ir.Operation.create(name, types, list(operands), attributes)
    if any(isinstance(kind, TensorType) and not is_static(*kind.shape) for kind in kinds):
        set_types(op, op.results, kinds)
    return list(op.results)


def holds_floats(value: ir.Value) -> bool:
    """Return whether this is a tensor of f32, f16 or bf16 that is not empty."""
    return is_tensor(value) and dtype_of(value) in KERNEL_FLOATS and 0 not in shape_of(value)


def shape_of(value: ir.Value) -> tuple[int, ...]:
    """Return a tensor's shape, which may hold dynamic sizes."""
    return type_of(value).shape


def dtype_of(value: ir.Value) -> DType:
    """Return a tensor's element type."""
    return type_of(value).dtype


def tensor_type(shape: Sequence[int], dtype: DType) -> TensorType:
    """Return the `TensorType` for any sequence of sizes and a dtype."""
    return TensorType(tuple(shape), dtype)


def with_shape(value: ir.Value, shape: Sequence[int]) -> TensorType:
    """Return the type of a tensor with this shape and the dtype of `value`."""
    return tensor_type(shape, dtype_of(value))


def element_type(dtype: DType) -> ir.Type:
    """Return the builtin MLIR type of a dtype. Integers are signless."""
    return ir.Type.parse(ELEMENT_TYPES[dtype].removeprefix("s").removeprefix("u"))


def builtin_type(shape: Sequence[int], dtype: DType) -> ir.Type:
    """Return the builtin ranked tensor type with this shape and dtype."""
    sizes = [size if is_static(size) else ir.ShapedType.get_dynamic_size() for size in shape]
    return ir.RankedTensorType.get(sizes, element_type(dtype))


def builtin_size(size: int, kind: ir.Type | None = None) -> ir.Value:
    """Emit a size as a value of a builtin type, by default `index`.

    A dynamic size becomes an unrealized cast, which IREE cannot lower: only our own linker takes
    it.
    """
    kind = kind or ir.IndexType.get()
    if is_static(size):
        return arith.constant(kind, size)
    return create("builtin.unrealized_conversion_cast", [kind], [constant(size)])[0]


def dynamic_sizes(shape: Sequence[int]) -> list[ir.Value]:
    """Emit an `index` value for each dynamic size in a shape."""
    return [builtin_size(size) for size in shape if not is_static(size)]


def unwritten(kind: TensorType) -> ir.Value:
    """Emit an uninitialized torch tensor of this type."""
    (empty,) = create("tensor.empty", [builtin_type(*kind)], dynamic_sizes(kind.shape))
    return from_builtin(empty, kind)


def functions(module: ir.Operation) -> list[ir.Operation]:
    """Return the `func.func` ops of a module."""
    return list(children(module, "func.func"))


def body_of(op: ir.Operation) -> ir.Block:
    """Return the first block of an op's first region."""
    return op.regions[0].blocks[0]


def terminator_of(function: ir.Operation) -> ir.Operation:
    """Return the last op of a function's body."""
    ops = body_of(function).operations
    return ops[len(ops) - 1].operation


def update_function_type(function: ir.Operation) -> None:
    """Make a function's type match its block's arguments and the values that it returns."""
    arguments = [argument.type for argument in body_of(function).arguments]
    results = [result.type for result in terminator_of(function).operands]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(arguments, results))


def find(module: ir.Operation, *names: str) -> list[ir.Operation]:
    """Return the ops that have one of these short names, in program order."""
    wanted = set(names)
    return [op for op in operations(module) if name_of(op) in wanted]


def operations(module: ir.Operation) -> list[ir.Operation]:
    """Return the top-level ops of all of a module's functions, in program order."""
    return [op.operation for function in functions(module) for op in body_of(function)]


def name_of(op: ir.Operation) -> str:
    """Return an op's short name, such as `aten.relu`, or the name inside a `torch.operator`."""
    if (name := op.name) == "torch.operator":
        name = op.attributes["name"].value
    return str(name).removeprefix("torch.")


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """Return the op that makes this value if it has one of these names, or else None."""
    if isinstance(owner := value.owner, ir.Block):
        return None
    return op if name_of(op := owner.operation) in names else None


def only_user(value: ir.Value, *names: str) -> ir.Operation | None:
    """Return the value's user if it has just one, with one of these names, or else None."""
    users = [use.owner.operation for use in value.uses]
    return users[0] if len(users) == 1 and name_of(users[0]) in names else None


class NotConstantError(Exception):
    """An operand is known only at run time, so a rewrite that needs it does not apply."""


def constant_of(value: ir.Value) -> Any:
    """Return the Python value of a constant scalar, size, string, None or list.

    Anything else raises `NotConstantError`.
    """
    if isinstance(owner := value.owner, ir.Block):
        raise NotConstantError
    name = name_of(op := owner.operation)
    if name in ("constant.int", "constant.float", "constant.bool", "constant.str"):
        return op.attributes["value"].value
    if name == LIST:
        return [constant_of(item) for item in op.operands]
    if name in ("aten.Int.bool", SIZE):
        inner = constant_of(op.operands[0])
        return read_size(inner) if name == SIZE else inner
    if name in ("constant.none", "constant.device"):
        return None
    raise NotConstantError


def tensor_or_constant(value: ir.Value) -> Any:
    """Return a tensor as it is and a constant as its Python value, also inside a list.

    A number that the importer wrapped in a tensor is a number again. A float that is computed from
    sizes is a term.
    """
    if op := producer(value, LIST, FLOAT, "prim.NumToTensor.Scalar", "derefine"):
        inner = list(map(tensor_or_constant, op.operands))
        name = name_of(op)
        return inner if name == LIST else from_text(*inner)[0] if name == FLOAT else inner[0]
    return value if is_tensor(value) else constant_of(value)


def is_none(value: ir.Value) -> bool:
    """Return whether a value is torch's None."""
    return str(value.type) == "!torch.none"


def constant(value: Any) -> ir.Value:
    """Emit a scalar, a string, None or a list of integers."""
    if isinstance(value, list | tuple):
        return emit(LIST, ir.Type.parse("!torch.list<int>"), *value)
    if isinstance(value, Size):
        return emit("operator", ir.Type.parse("!torch.int"), repr(value), name=to_attribute(SIZE))
    if value is None:
        return emit("constant.none", ir.Type.parse("!torch.none"))
    kind = type(value).__name__
    return emit(f"constant.{kind}", ir.Type.parse(f"!torch.{kind}"), value=to_attribute(value))


def emit(
    name: str, result: TensorType | ir.Type, /, *operands: Any, **attributes: ir.Attribute
) -> ir.Value:
    """Emit a torch op with one result. Python operands become constants."""
    values = [item if isinstance(item, ir.Value) else constant(item) for item in operands]
    return create(f"torch.{name}", [result], values, attributes)[0]


def permute(value: ir.Value, order: Permutation) -> ir.Value:
    """Emit an `aten.permute`, unless the order is the identity."""
    if order == Permutation.identity(len(order)):
        return value
    return emit("aten.permute", with_shape(value, order(shape_of(value))), value, order.axes)


def view(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Emit an `aten.view`, unless the tensor has this shape already."""
    if shape_of(value) == tuple(shape):
        return value
    return emit("aten.view", with_shape(value, shape), value, shape)


def with_rank(value: ir.Value, rank: int) -> ir.Value:
    """View a tensor at this rank, with the leading axes of size 1 that broadcasting would add."""
    shape = shape_of(value)
    return view(value, (1,) * (rank - len(shape)) + shape)


def convert(value: ir.Value, dtype: DType) -> ir.Value:
    """Emit a conversion to `dtype`, unless the tensor has it already."""
    if dtype_of(value) == dtype:
        return value
    result = tensor_type(shape_of(value), dtype)
    return emit("aten.to.dtype", result, value, dtype.torch_number, False, False, None)


def zeros(like: ir.Value, of_same_dtype: ir.Value) -> ir.Value:
    """Emit zeros of the type of `like`, as a `new_zeros` on the tensor `of_same_dtype`."""
    return emit("aten.new_zeros", type_of(like), of_same_dtype, shape_of(like), *[None] * 4)


def reordering(op: ir.Operation) -> Permutation | None:
    """Return the permutation that `op` applies to its operand, or None if it does anything more."""
    name = name_of(op)
    if name not in ("aten.permute", "aten.transpose.int", "aten.t", *_ALIASES):
        return None
    if not (is_tensor(op.operands[0]) and is_tensor(op.result) and shape_of(op.result)):
        return None
    if name in _ALIASES and not same_type(op.operands[0], op.result):
        return None
    axes = list(range(len(shape_of(op.result))))
    try:
        if name == "aten.permute":
            axes = [axes[axis] for axis in constant_of(op.operands[1])]
        elif name not in _ALIASES:
            a, b = (0, -1) if name == "aten.t" else map(constant_of, list(op.operands)[1:])
            axes[a], axes[b] = axes[b], axes[a]
    except NotConstantError:
        return None
    return Permutation(axes)


def pad_sides(pad: ir.Operation) -> list[tuple[int, int]]:
    """Return a pad op's (before, after) for every axis. torch lists them last axis first."""
    amounts = constant_of(pad.operands[1])
    amounts += [0] * (2 * len(shape_of(pad.result)) - len(amounts))
    return list(zip(amounts[::2], amounts[1::2]))[::-1]


def is_frozen(value: ir.Value) -> bool:
    """Return whether this is a weight, or is made from weights by view ops, maps and `cat`."""
    view_ops = "aten.view", "aten.permute", "aten.expand", "aten.unsqueeze", "stridewise.map"
    if not (op := producer(value, *view_ops, "aten.cat")):
        return producer(value, *FROZEN) is not None
    given = op.operands[0].owner.operands if name_of(op) == "aten.cat" else op.operands
    parts = [each for each in given if is_tensor(each) and not is_unwritten(each)]
    return bool(parts) and SHAPES not in op.attributes and all(map(is_frozen, parts))


def is_unwritten(value: ir.Value) -> bool:
    """Return whether this is an uninitialized tensor, as `unwritten` emits."""
    op = producer(value, "torch_c.from_builtin_tensor")
    return bool(op and producer(op.operands[0], "tensor.empty"))


def to_builtin(value: ir.Value) -> ir.Value:
    """Emit the conversion of a torch tensor to a builtin one."""
    result = builtin_type(*type_of(value))
    return ir.Operation.create("torch_c.to_builtin_tensor", [result], [value]).result


def from_builtin(value: ir.Value, result: TensorType) -> ir.Value:
    """Emit the conversion of a builtin tensor to a torch one of the type `result`."""
    return create("torch_c.from_builtin_tensor", [result], [value])[0]


@contextmanager
def before(op: ir.Operation, location: ir.Location | None = None) -> Iterator[None]:
    """Insert new ops in front of `op` during the block, by default with its location.

    A `DynamicShapeError` in the block is raised again with the op's name and source line.
    """
    with ir.InsertionPoint(op), location or op.location:
        try:
            yield
        except DynamicShapeError as error:
            subject = place_of(name_of(op), op.location)
            raise DynamicShapeError(f"{subject} cannot take dynamic shapes: {error}") from None


def replace(op: ir.Operation, value: ir.Value) -> None:
    """Replace all uses of an op's one result with `value`, and erase the op."""
    op.result.replace_all_uses_with(value)
    op.erase()


def erase_with_readers(op: ir.Operation) -> None:
    """Erase an op and all that still reads it, such as views that nothing needs."""
    while reader := next((use.owner for result in op.results for use in result.uses), None):
        erase_with_readers(reader.operation)
    op.erase()


def erase_dead_ops(module: ir.Operation) -> None:
    """Erase the ops whose results are unused, which is safe as exported graphs are functional."""
    for op in reversed(operations(module)):
        unused = len(op.results) > 0 and not any(any(result.uses) for result in op.results)
        if unused and op.name.startswith(("torch", "linalg.", "tensor.", "builtin.unrealized")):
            op.erase()


def depending_on_arguments(module: ir.Operation) -> set[ir.Value]:
    """Return the values that depend on a call's arguments or on their dynamic sizes.

    The others are computed once, when the program loads.
    """
    found = {value for function in functions(module) for value in body_of(function).arguments}
    for op in operations(module):
        inside = (op, *descendants(op)) if len(op.regions) else (op,)
        reads_sizes = name_of(op) in (SIZE, FLOAT) or SHAPES in op.attributes
        if reads_sizes or any(value in found for inner in inside for value in inner.operands):
            found.update(op.results)
    return found


def without_views(value: ir.Value, names: Sequence[str] = ("aten.view",)) -> ir.Value:
    """Return the tensor that `value` is a reshape of, through any number of these ops."""
    while op := producer(value, *names):
        value = op.operands[0]
    return value


def needed_after(values: Iterable[ir.Value], place: ir.Operation) -> list[ir.Operation]:
    """Return the ops that these values depend on, from `place` on, each after those it reads."""
    found: dict[ir.Value, ir.Operation] = {}
    waiting = [(value, False) for value in values]
    while waiting:
        value, is_opened = waiting.pop()
        if isinstance(value.owner, ir.Block) or (op := value.owner.operation).results[0] in found:
            continue
        if is_opened:
            found[op.results[0]] = op
        elif not op.is_before_in_block(place):
            waiting += [(value, True), *((operand, False) for operand in op.operands)]
    return list(found.values())


def hoist(values: Iterable[ir.Value], place: ir.Operation) -> bool:
    """Compute these values before `place`, unless they depend on it. Return whether they are."""
    if place in (ops := needed_after(values, place)):
        return False
    for op in ops:
        op.move_before(place)
    return True
