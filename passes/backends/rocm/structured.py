"""A small layer over linalg, on tensors whose axes have names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from stridewise.passes.ir.builder import Builder, Value

# For an axis that is not simply a loop of the same name: the loops that it sums, with their scales.
Windows = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Named:
    """`sizes` has the outermost axis first."""

    value: ir.Value
    sizes: Mapping[str, int]

    @property
    def element(self) -> ir.Type:
        return self.value.type.element_type


def ranked(sizes: Mapping[str, int], element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(list(sizes.values()), element)


def load(
    binding: ir.Value,
    sizes: Mapping[str, int],
    element: ir.Type,
    read: Mapping[str, int] | None = None,
) -> Named:
    """The buffer as a tensor. `read` shortens some of its axes."""
    loaded = {axis: (read or {}).get(axis, size) for axis, size in sizes.items()}
    op = ir.Operation.create(
        "iree_tensor_ext.dispatch.tensor.load",
        [ranked(loaded, element)],
        [_subspan(binding, "readonly", ranked(sizes, element))],
        _slice_attributes(list(loaded.values()), operands=1),
    )
    return Named(op.result, loaded)


def store(value: ir.Value, binding: ir.Value) -> None:
    operands = [value, _subspan(binding, "writeonly", value.type)]
    whole = _slice_attributes(value.type.shape, operands=2)
    ir.Operation.create("iree_tensor_ext.dispatch.tensor.store", [], operands, whole)


def _subspan(binding: ir.Value, access: str, kind: ir.Type) -> ir.Value:
    typed = ir.Type.parse(f"!iree_tensor_ext.dispatch.tensor<{access}:{kind}>")
    start = arith.constant(ir.IndexType.get(), 0)
    return ir.Operation.create("stream.binding.subspan", [typed], [binding, start]).result


def _slice_attributes(sizes: Sequence[int], operands: int) -> dict[str, ir.Attribute]:
    return {
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([1] * operands + [0] * 4),
        "static_offsets": ir.DenseI64ArrayAttr.get([0] * len(sizes)),
        "static_sizes": ir.DenseI64ArrayAttr.get(list(sizes)),
        "static_strides": ir.DenseI64ArrayAttr.get([1] * len(sizes)),
    }


def pad(source: Named, sides: Mapping[str, tuple[int, int]]) -> Named:
    low, high = ([sides.get(axis, (0, 0))[side] for axis in source.sizes] for side in (0, 1))
    if not any((*low, *high)):
        return source
    sizes = {axis: size + sum(sides.get(axis, ())) for axis, size in source.sizes.items()}
    zero = arith.constant(source.element, 0.0)
    op = tensor.PadOp(ranked(sizes, source.element), source.value, [], [], low, high)
    with ir.InsertionPoint(op.region.blocks.append(*[ir.IndexType.get()] * len(sizes))):
        tensor.YieldOp(zero)
    return Named(op.result, sizes)


def zeros(b: Builder, sizes: Mapping[str, int]) -> Named:
    return Named(linalg.fill(b.constant(0), outs=[empty(sizes, b.f32).value]), sizes)


def empty(sizes: Mapping[str, int], element: ir.Type) -> Named:
    return Named(tensor.empty(list(sizes.values()), element), sizes)


def generic(
    b: Builder,
    inputs: Sequence[Named],
    output: Named,
    body: Callable[..., ir.Value],
    summed: Sequence[str] = (),
    windows: Windows | None = None,
) -> Named:
    """Loops over the output's axes and `summed`. `body` gets the output's element last."""
    loops = [*output.sizes, *summed]

    def expression(axis: str) -> ir.AffineExpr:
        scales = (windows or {}).get(axis, {axis: 1})
        terms = (ir.AffineDimExpr.get(loops.index(a)) * n for a, n in scales.items() if a in loops)
        return sum(terms, ir.AffineConstantExpr.get(0))

    operands = (*inputs, output)
    maps = [ir.AffineMap.get(len(loops), 0, list(map(expression, each.sizes))) for each in operands]
    kinds = ["parallel"] * len(output.sizes) + ["reduction"] * len(summed)
    values = [each.value for each in inputs]
    op = linalg.GenericOp([output.value.type], values, [output.value], maps, kinds)
    block = op.region.blocks.append(*(each.element for each in operands))
    with b.inside(block):
        linalg.YieldOp([body(*map(Value, block.arguments))])
    return Named(op.result, output.sizes)
