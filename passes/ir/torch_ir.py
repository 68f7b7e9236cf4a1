"""Reading and writing the torch dialect, which has no Python bindings."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir

from stridewise.passes.ir.modules import children, descendants, to_attribute
from stridewise.passes.signatures.permutation import Permutation

ELEMENT_TYPES = {
    "bool": "i1",
    "uint8": "ui8",
    "int8": "si8",
    "int16": "si16",
    "int32": "si32",
    "int64": "si64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
}
LIST, LITERAL = "prim.ListConstruct", "vtensor.literal"

GENERATED_TYPES = ("float32", "float16", "bfloat16")
# torch's own numbers for those types.
_SCALAR_TYPES = dict(zip(ELEMENT_TYPES, (11, 0, 1, 2, 3, 4, 5, 15, 6, 7)))
# In a graph of values, these change nothing if they keep the shape.
_ALIASES = (
    "aten.clone",
    "aten.alias",
    "aten.detach",
    "aten.contiguous",
    "aten.view",
    "aten.expand",
)
_DTYPES = {element: dtype for dtype, element in ELEMENT_TYPES.items()}
_STATIC_TENSOR = re.compile(r"!torch\.vtensor<\[([\d,]*)\],(\w+)>")


def is_tensor(value: ir.Value) -> bool:
    """Whether this is a tensor of a known shape and of a type that we handle."""
    found = _STATIC_TENSOR.fullmatch(str(value.type))
    return found is not None and found[2] in _DTYPES


def holds_floats(value: ir.Value) -> bool:
    """Whether generated kernels can take this value."""
    return is_tensor(value) and dtype_of(value) in GENERATED_TYPES and 0 not in shape_of(value)


def shape_of(value: ir.Value) -> tuple[int, ...]:
    return tuple(int(size) for size in _parts(value)[1].split(",") if size)


def dtype_of(value: ir.Value) -> str:
    return _DTYPES[_parts(value)[2]]


def _parts(value: ir.Value) -> re.Match[str]:
    found = _STATIC_TENSOR.fullmatch(str(value.type))
    assert found, value.type
    return found


def tensor_type(shape: Sequence[int], dtype: str) -> ir.Type:
    return ir.Type.parse(f"!torch.vtensor<[{','.join(map(str, shape))}],{ELEMENT_TYPES[dtype]}>")


def with_shape(value: ir.Value, shape: Sequence[int]) -> ir.Type:
    return tensor_type(shape, dtype_of(value))


def element_type(dtype: str) -> ir.Type:
    return ir.Type.parse(ELEMENT_TYPES[dtype].removeprefix("s").removeprefix("u"))


def builtin_type(shape: Sequence[int], dtype: str) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), element_type(dtype))


def functions(module: ir.Operation) -> list[ir.Operation]:
    return list(children(module, "func.func"))


def body_of(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def terminator_of(function: ir.Operation) -> ir.Operation:
    ops = body_of(function).operations
    return ops[len(ops) - 1].operation


def update_function_type(function: ir.Operation) -> None:
    arguments = [argument.type for argument in body_of(function).arguments]
    results = [result.type for result in terminator_of(function).operands]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(arguments, results))


def find(module: ir.Operation, *names: str) -> list[ir.Operation]:
    """The ops with one of these names, in program order."""
    return [op for op in operations(module) if name_of(op) in names]


def operations(module: ir.Operation) -> list[ir.Operation]:
    return [op.operation for function in functions(module) for op in body_of(function)]


def name_of(op: ir.Operation) -> str:
    """A short name: `aten.relu`, or the name inside a `torch.operator`."""
    name = op.attributes["name"].value if op.name == "torch.operator" else op.name
    return str(name).removeprefix("torch.")


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """The op that makes this value, if it has one of these names."""
    if isinstance(value.owner, ir.Block):
        return None
    op = value.owner.operation
    return op if name_of(op) in names else None


def only_user(value: ir.Value, *names: str) -> ir.Operation | None:
    """The op that alone uses this value, if it has one of these names."""
    users = [use.owner.operation for use in value.uses]
    return users[0] if len(users) == 1 and name_of(users[0]) in names else None


class NotConstantError(Exception):
    """An operand is known only at run time, so a rewrite that needs it does not apply."""


def constant_of(value: ir.Value) -> Any:
    """The Python value of a constant scalar, string, None or list."""
    if op := producer(value, LIST):
        return [constant_of(item) for item in op.operands]
    if op := producer(value, "constant.int", "constant.float", "constant.bool", "constant.str"):
        return op.attributes["value"].value
    if op := producer(value, "aten.Int.bool"):
        return constant_of(op.operands[0])
    if producer(value, "constant.none", "constant.device"):
        return None
    raise NotConstantError


def tensor_or_constant(value: ir.Value) -> Any:
    """The same for each item of a list. A number that the importer wrapped is a number again."""
    if op := producer(value, LIST):
        return list(map(tensor_or_constant, op.operands))
    if op := producer(value, "prim.NumToTensor.Scalar", "derefine"):
        return tensor_or_constant(op.operands[0])
    return value if is_tensor(value) else constant_of(value)


def is_none(value: ir.Value) -> bool:
    return str(value.type) == "!torch.none"


def constant(value: Any) -> ir.Value:
    """Emit a scalar, a string, None or a list of integers."""
    if isinstance(value, list | tuple):
        return emit(LIST, ir.Type.parse("!torch.list<int>"), *value)
    if value is None:
        return emit("constant.none", ir.Type.parse("!torch.none"))
    kind = type(value).__name__
    return emit(f"constant.{kind}", ir.Type.parse(f"!torch.{kind}"), value=to_attribute(value))


def emit(name: str, result: ir.Type, /, *operands: Any, **attributes: ir.Attribute) -> ir.Value:
    """Emit a torch op with one result. Python operands become constants."""
    values = [item if isinstance(item, ir.Value) else constant(item) for item in operands]
    return ir.Operation.create(f"torch.{name}", [result], values, attributes).result


def permute(value: ir.Value, order: Permutation) -> ir.Value:
    if order == Permutation.identity(len(order)):
        return value
    return emit("aten.permute", with_shape(value, order(shape_of(value))), value, order.axes)


def view(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    if shape_of(value) == tuple(shape):
        return value
    return emit("aten.view", with_shape(value, shape), value, shape)


def with_rank(value: ir.Value, rank: int) -> ir.Value:
    """With the leading axes that broadcasting would add."""
    shape = shape_of(value)
    return view(value, (1,) * (rank - len(shape)) + shape)


def convert(value: ir.Value, dtype: str) -> ir.Value:
    if dtype_of(value) == dtype:
        return value
    result = tensor_type(shape_of(value), dtype)
    return emit("aten.to.dtype", result, value, _SCALAR_TYPES[dtype], False, False, None)


def zeros(like: ir.Value, of_same_dtype: ir.Value) -> ir.Value:
    return emit("aten.new_zeros", like.type, of_same_dtype, shape_of(like), *[None] * 4)


def reordering(op: ir.Operation) -> Permutation | None:
    """The order of its operand's axes, if `op` at most reorders them."""
    name = name_of(op)
    if name not in ("aten.permute", "aten.transpose.int", "aten.t", *_ALIASES):
        return None
    if not (is_tensor(op.operands[0]) and is_tensor(op.result) and shape_of(op.result)):
        return None
    if name in _ALIASES and op.operands[0].type != op.result.type:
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
    """(before, after) for every axis. torch lists them from the last axis backwards."""
    amounts = constant_of(pad.operands[1])
    amounts += [0] * (2 * len(shape_of(pad.result)) - len(amounts))
    return list(zip(amounts[::2], amounts[1::2]))[::-1]


def is_frozen(value: ir.Value) -> bool:
    """Whether this is a weight, or a rearrangement of one."""
    while op := producer(value, "aten.view", "aten.permute", "aten.expand", "aten.unsqueeze"):
        value = op.operands[0]
    return producer(value, LITERAL) is not None


def to_builtin(value: ir.Value) -> ir.Value:
    result = builtin_type(shape_of(value), dtype_of(value))
    return ir.Operation.create("torch_c.to_builtin_tensor", [result], [value]).result


def from_builtin(value: ir.Value, result: ir.Type) -> ir.Value:
    return ir.Operation.create("torch_c.from_builtin_tensor", [result], [value]).result


@contextmanager
def before(op: ir.Operation, location: ir.Location | None = None) -> Iterator[None]:
    """New ops go in front of `op`, and inherit its source line."""
    with ir.InsertionPoint(op), location or op.location:
        yield


def replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def erase_dead_ops(module: ir.Operation) -> None:
    """Exported graphs are functional, so a torch op whose results go unused does nothing."""
    for op in reversed(operations(module)):
        unused = len(op.results) > 0 and not any(any(result.uses) for result in op.results)
        if unused and op.name.startswith(("torch", "linalg.", "tensor.")):
            op.erase()


def depending_on_arguments(module: ir.Operation) -> set[ir.Value]:
    """IREE computes the others once, when the program loads."""
    found = {value for function in functions(module) for value in body_of(function).arguments}
    for op in operations(module):
        if any(value in found for inner in (op, *descendants(op)) for value in inner.operands):
            found.update(op.results)
    return found
