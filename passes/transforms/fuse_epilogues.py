"""Fuse the elementwise ops after a convolution or a matmul into its epilogue.

An epilogue is unrolled over a register tile, so a long one does better as a kernel of its own.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace

from iree.compiler import ir

from stridewise.core.dtypes import BYTE_TYPES, U8, DType
from stridewise.core.permutation import Permutation
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import Term, operand, rewritten
from stridewise.passes.ir.torch_ir import dtype_of, name_of, shape_of
from stridewise.passes.kernels.elementwise.reading import (
    CASTS,
    arguments_of,
    is_elementwise,
    scalar_in,
    term_of,
)
from stridewise.passes.kernels.gemm.op import ConvOp, GemmOp, MatmulOp
from stridewise.passes.kernels.gemm.problem import TAKING_A_TENSOR
from stridewise.passes.kernels.gemm.unpacking import UnpackingOp
from stridewise.passes.kernels.maps.problem import instructions_in
from stridewise.passes.kernels.op import read_kernel_op
from stridewise.passes.transforms.rewriting import Context, Rewriting, Rules, give, stem
from stridewise.passes.transforms.step_functions import is_step

rules = Rules()
_VIEWS = ("aten.view", "aten.reshape", "aten._unsafe_view")
# CUDA and HIP bind at most 16 tensors to a kernel.
_MOST_EXTRAS = 10
# Fusing saves storing the result and loading it again. But an epilogue is unrolled over a register
# tile, so past this many instructions for each byte saved, a kernel of its own does better.
_INSTRUCTIONS_FOR_A_BYTE = 16


class FuseEpilogues(Rewriting):
    """Fuses the longest run of elementwise ops that pays into the GEMM before it.

    It runs once layouts are settled, so that a view between two ops changes nothing in memory.
    """

    rules, is_optional = rules, True


@rules(ConvOp.name, MatmulOp.name, UnpackingOp.name, context=True)
def _fuse(context: Context, op: ir.Operation, *_: object) -> None:
    gemm = read_kernel_op(op)
    assert isinstance(gemm, GemmOp)
    epilogue = _Epilogue(op, gemm, context.constants)
    for last, fused in [*epilogue.candidates()][-1:]:
        with torch_ir.before(last, op.location):
            give(last.result, fused.emit())
        # A dead op would count as a user of another GEMM's result.
        for value in reversed(epilogue.values):
            if value != op.result and not any(value.uses):
                value.owner.operation.erase()


class _Epilogue:
    """Grows a GEMM's epilogue by taking in the ops that follow it, one by one in program order."""

    def __init__(self, op: ir.Operation, gemm: GemmOp, weights: set[ir.Value]) -> None:
        self._gemm, self._dtype, self._has_step, self._weights = gemm, gemm.dtype, False, weights
        problem = gemm.problem()
        start = operand(0, problem.accumulator) if problem.term is None else problem.term
        self._terms = {op.result: start.to(self._dtype)}

    def candidates(self) -> Iterator[tuple[ir.Operation, GemmOp]]:
        """Yield each op at which the epilogue could end, with the GEMM that would compute it."""
        while (op := self._next_user()) and self._take(op):
            term, dtype = self._terms[op.result], dtype_of(op.result)
            term = term if self._has_step else _without_rounding(term, self._dtype)
            if instructions_in(term) > _INSTRUCTIONS_FOR_A_BYTE * 2 * self._dtype.itemsize:
                return
            # A kernel that reads the result can widen it for free.
            widens = _widens(op) and not _is_returned(op.result)
            is_whole = all(value == op.result for value, _ in self._outside_uses())
            if (
                is_whole
                and dtype in self._gemm.result_dtypes
                and not widens
                and name_of(op) not in _VIEWS
            ):
                yield op, replace(self._gemm, formula=repr(term))

    @property
    def values(self) -> list[ir.Value]:
        """The GEMM's result and those of the ops taken in, in program order."""
        return list(self._terms)

    def _outside_uses(self) -> list[tuple[ir.Value, ir.Operation]]:
        uses = ((value, use.owner.operation) for value in self._terms for use in value.uses)
        return [(v, op) for v, op in uses if len(op.results) != 1 or op.result not in self._terms]

    def _next_user(self) -> ir.Operation | None:
        first = None
        for _, user in self._outside_uses():
            first = user if first is None or user.is_before_in_block(first) else first
        return first

    def _take(self, op: ir.Operation) -> bool:
        if name_of(op) in _VIEWS and torch_ir.is_tensor(op.result):
            self._terms[op.result] = self._terms[op.operands[0]]
            return True
        # A weight gradient has no epilogue, but can store another dtype.
        is_for_filter = isinstance(self._gemm, ConvOp) and self._gemm.computes == "filter"
        if not is_elementwise(op) or (is_for_filter and not _widens(op)):
            return False
        gemm, shape = self._gemm, shape_of(op.result)
        tensors = dict.fromkeys(each for each in arguments_of(op) if isinstance(each, ir.Value))
        if any(shape_of(value) != shape for value in tensors if value in self._terms):
            return False
        sources = self._sources([value for value in tensors if value not in self._terms], op)
        with torch_ir.before(op):
            extras = {source: _as_extra(gemm, source, shape) for source in sources}
        first = len(gemm.operands) - 1
        if not all(extras.values()) or first + len(extras) > _MOST_EXTRAS:
            return False
        known = {value: operand(n, dtype_of(value)) for n, value in enumerate(extras, first)}
        known |= self._terms

        def read(value: ir.Value) -> Term:
            return known[value] if value in known else term_of(value.owner.operation, read)

        self._terms[op.result] = term_of(op, read)
        self._has_step |= is_step(op)
        self._gemm = replace(
            gemm,
            operands=(*gemm.operands, *extras.values()),
            layouts=gemm.layouts + gemm.layouts[-1:] * len(extras),
            epilogue=(*gemm.epilogue, *_names(op, bool(extras))),
        )
        return True

    def _sources(self, values: list[ir.Value], reader: ir.Operation) -> list[ir.Value]:
        """Return the tensors to read for these operands.

        One of full size is computed in the epilogue if nothing else needs it, and that takes no
        more reading: a ReLU's mask from its result, or a GELU's slope from its input.
        """
        plain = [_source(value) for value in values if scalar_in(value) is None]
        shape, inside, found = shape_of(reader.result), [reader], list(plain)
        while value := next((v for v in found if self._can_compute(v, shape, inside)), None):
            inside.append(op := value.owner.operation)
            given = (
                v for v in arguments_of(op) if isinstance(v, ir.Value) and scalar_in(v) is None
            )
            found = [each for each in dict.fromkeys([*found, *given]) if each != value]
        read = (sum(shape_of(each) == shape for each in own) for own in (found, plain))
        is_lighter = operator.le(*read) and self._terms.keys().isdisjoint(found)
        return found if is_lighter and len(found) <= _MOST_EXTRAS // 2 else plain

    def _can_compute(self, value: ir.Value, shape: object, inside: list[ir.Operation]) -> bool:
        if isinstance(value.owner, ir.Block) or value in self._weights or shape_of(value) != shape:
            return False
        is_private = all(use.owner.operation in inside for use in value.uses)
        is_code = dtype_of(value) in BYTE_TYPES
        return is_private and not is_code and is_elementwise(value.owner.operation)


def _widens(op: ir.Operation) -> bool:
    return name_of(op) in CASTS and dtype_of(op.result).bits > dtype_of(op.operands[0]).bits


def _is_returned(value: ir.Value) -> bool:
    users = (use.owner.operation for use in value.uses)
    return any(
        _is_returned(op.result) if name_of(op) in _VIEWS else op.name == "func.return"
        for op in users
    )


def _source(value: ir.Value) -> ir.Value:
    """Return the bytes that a tensor is dequantized from by numbers, or else the tensor itself."""
    found = at = value
    while not isinstance(at.owner, ir.Block) and is_elementwise(op := at.owner.operation):
        at, *others = arguments_of(op)
        is_light = name_of(op) in CASTS or stem(op) in ("sub", "mul")
        if not (is_light and isinstance(at, ir.Value)) or any(
            isinstance(n, ir.Value) for n in others
        ):
            break
        if dtype_of(at) in BYTE_TYPES:
            found = at
            # Signed codes may only be a shift of the unsigned ones that are stored.
            if dtype_of(at) == U8:
                break
    return found


def _names(op: ir.Operation, reads_extra: bool) -> list[str]:
    """Name an op in an epilogue. The names are part of a tuning's key, so keep them as they are."""
    name, settings = stem(op), arguments_of(op)[1:]
    if name in TAKING_A_TENSOR and not reads_extra:
        return [{"add": "plus", "mul": "times"}[name]]
    if name in ("hardtanh", "clamp") and settings == [0, 6]:
        return ["relu6"]
    return [] if name_of(op) in CASTS else ["gelu_tanh" if settings == ["tanh"] else name]


def _without_rounding(term: Term, dtype: DType) -> Term:
    """Keep in f32 what eager rounds to the GEMM's own dtype between two ops."""

    def rule(t: Term) -> Term:
        match t.op, t.args:
            case "cast", [Term(op="cast", dtype=narrow, args=[wide])] if narrow == dtype:
                return wide if wide.dtype == t.dtype == dtype.widened else t
        return t

    return rewritten([term], rule)[0]


def _as_extra(gemm: GemmOp, other: ir.Value, seen_as: tuple[int, ...]) -> ir.Value | None:
    """View `other`, which broadcasts to the view `seen_as` of the result, in the result's axes."""
    shape, stored = shape_of(other), gemm.layouts[-1](gemm.shape)
    shape = (1,) * (len(seen_as) - len(shape)) + shape
    if any(size not in (1, whole) for size, whole in zip(shape, seen_as)):
        return None
    if shape == seen_as:
        return torch_ir.view(other, stored)
    varying = {axis for axis, size in zip(_axes(seen_as), shape) if size != 1}
    sizes = [size if (size, stride) in varying else 1 for size, stride in _axes(stored)]
    return torch_ir.view(other, sizes) if math.prod(sizes) == math.prod(shape) else None


def _axes(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Views share an axis if they agree on its size and stride."""
    return list(zip(shape, Permutation.identity(len(shape)).strides(shape)))
