"""Finds small maps that can share one launch, which would otherwise cost more than they do."""

import math
from collections.abc import Sequence, Set

from iree.compiler import ir

from stridewise.core.sizes import is_static
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import from_attribute
from stridewise.passes.kernels.maps.op import MapOp
from stridewise.passes.transforms.lower_moves import changed_operand

_MOST_ELEMENTS = 2**15


def is_small_map(op: ir.Operation) -> bool:
    """Return whether an op is a map of a static size, for which a launch is most of the time."""
    if torch_ir.name_of(op) != MapOp.name:
        return False
    elements = math.prod(from_attribute(op.attributes["shape"]))
    return is_static(elements) and elements <= _MOST_ELEMENTS


def launch_groups(
    ops: Sequence[ir.Operation], computed: Set[ir.Value], most_bindings: int
) -> list[list[ir.Operation]]:
    """Divide kernel ops, given in order, into groups that each launch at their first op's place.

    A group is neighbours that do not touch each other's results, or else maps that read nothing but
    arguments, such as a batch norm's scale and shift. `computed` holds what depends on a call.
    """
    groups: list[list[ir.Operation]] = []
    neighbours: list[ir.Operation] = []
    early: list[ir.Operation] = []
    for op in ops:
        if not (op.results[0] in computed and is_small_map(op)):
            groups.append([op])
            neighbours = []
            continue
        is_early = changed_operand(op) is None and all(map(_is_argument, op.operands))
        group = early if is_early else neighbours
        bindings = sum(
            len(each.operands) + (changed_operand(each) is None) for each in (*group, op)
        )
        if not group or bindings > most_bindings or not all(_are_apart(o, op) for o in group):
            groups.append(group := [])
            early, neighbours = (group, []) if is_early else (early, group)
        group.append(op)
    return groups


def _is_argument(value: ir.Value) -> bool:
    return isinstance(torch_ir.without_views(value).owner, ir.Block)


def _are_apart(first: ir.Operation, second: ir.Operation) -> bool:
    """Return whether neither op writes a tensor that the other reads or writes."""
    for writer, other in (first, second), (second, first):
        written = [writer.result]
        if (base := changed_operand(writer)) is not None:
            written.append(torch_ir.without_views(writer.operands[base]))
        if any(torch_ir.without_views(value) in written for value in other.operands):
            return False
    return True
