"""Add run-time checks of indices and integer divisors, reported in one more result."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from iree.compiler import ir

from stridewise.core.artifact import ENTRY_POINT, Check
from stridewise.core.dtypes import I32
from stridewise.core.serialization import to_json
from stridewise.core.sizes import may_be_empty
from stridewise.errors import UnsupportedError
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.locations import place_of
from stridewise.passes.ir.modules import CHECKS, checks_in, children, graph_of, to_attribute
from stridewise.passes.ir.terms import Term, constant, maximum, where
from stridewise.passes.kernels.elementwise.reading import arguments_of, is_elementwise
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.reduction.op import Reducing
from stridewise.passes.transforms import lower_indexing
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.rewriting import stem

_CHECKED = "stridewise.checked"
_DIVIDING = ("div", "floor_divide", "fmod", "remainder")

Found = tuple[ir.Value, Callable[[Term], Term], Check]


class AddChecks(Pass):
    """Gives the program an extra result: the number of a check that failed, from 1, or else 0.

    The runtime raises the error for that check.
    """

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        if not (graph := graph_of(module)):
            return
        unchecked = (op for op in children(graph) if _CHECKED not in op.attributes)
        found = [(op, *each) for op in unchecked for each in _checks_of(op)]
        if not found:
            return
        checks, end = list(checks_in(module)), torch_ir.terminator_of(graph)
        if not checks and graph.attributes["sym_name"].value != ENTRY_POINT:
            raise UnsupportedError("an op that needs a check was added after externalize-buffers")
        results, computed = list(end.operands), torch_ir.depending_on_arguments(module)
        failed = results.pop() if checks else None
        made: set[tuple[ir.Value, Term]] = set()
        # Checks of constants come first, so that they run once, at load.
        for op, value, is_wrong, check in sorted(found, key=lambda each: each[1] in computed):
            op.attributes[_CHECKED] = ir.UnitAttr.get()
            if (key := (value, is_wrong(Operands().read(value)))) not in made:
                made.add(key)
                checks.append(check)
                with torch_ir.before(end, op.location):
                    failed = _first_failure(failed, value, is_wrong, len(checks))
        with torch_ir.before(end):
            ir.Operation.create(end.name, [], [*results, failed])
        end.erase()
        torch_ir.update_function_type(graph)
        module.attributes[CHECKS] = to_attribute(to_json(checks))


def _first_failure(
    earlier: ir.Value | None, value: ir.Value, is_wrong: Callable[[Term], Term], number: int
) -> ir.Value:
    """Emit the status word after one more check. That of a single element is a map, which fuses."""
    shape = torch_ir.shape_of(value)
    if is_single := math.prod(shape) == 1:
        value = torch_ir.view(value, shape := (1,))
    r = Reducing("check", shape, range(len(shape)))
    status = where(is_wrong(r.input(value)), constant(number, I32), 0)
    status = status if is_single else status.apply("max")
    # The maximum of no elements is the lowest integer.
    status = maximum(status, 0) if may_be_empty(math.prod(shape)) else status
    if earlier is not None:
        status = where(r.input(earlier, r.kept) > 0, r.input(earlier, r.kept), status)
    return torch_ir.view(r.tabulate(status, [1]) if is_single else r.emit((status, r.kept))[0], [1])


def _checks_of(op: ir.Operation) -> Iterator[Found]:
    name = torch_ir.name_of(op)
    if name in lower_indexing.rules and "_unsafe" not in name:
        with suppress(torch_ir.NotConstantError):
            how = lower_indexing.indexing_of(op) or lower_indexing.Indexing((), {}, False)
            for axis, index in how.indices.items():
                size, low = how.shape[axis], -how.shape[axis] * how.wraps
                message = f"an index is out of range in {_place(op)}: axis {axis} has size {size}"
                if 0 not in torch_ir.shape_of(index):
                    yield index, partial(_is_outside, low, size), Check("index", message)
    elif stem(op) in _DIVIDING and is_elementwise(op) and not torch_ir.dtype_of(op.result).is_float:
        divisor, (shape, dtype) = arguments_of(op)[1], torch_ir.type_of(op.result)
        message = f"ZeroDivisionError: an integer divisor is 0 in {_place(op)}"
        if not isinstance(divisor, ir.Value):
            if constant(divisor, dtype).known == 0:
                raise UnsupportedError(message)
        elif 0 not in shape:
            yield divisor, lambda b: b.to(dtype).eq(0), Check("divisor", message)


def _is_outside(low: int, size: int, index: Term) -> Term:
    return (index < low) | (index >= size)


def _place(op: ir.Operation) -> str:
    return place_of(torch_ir.name_of(op), op.location)
