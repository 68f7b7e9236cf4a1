"""Lower each of our ops to launches of kernels that are generated for the target."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from iree.compiler import ir

from stridewise.core.sizes import as_typical
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.ir.locations import shared_location
from stridewise.passes.kernels.gemm.layers import layer_of
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.maps.op import MapOp
from stridewise.passes.kernels.op import KERNEL_OPS, verified
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.launch_groups import SharedLaunch, launch_groups
from stridewise.passes.transforms.summing import Begun, summing_for
from stridewise.passes.transforms.update_in_place import UPDATE


class LowerToKernels(Pass):
    """Chooses a schedule for each kernel op, and has a generator emit its launches.

    Equal problems share one kernel, however many layers they serve.
    """

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        library = KernelLibrary(module, compilation.target, compilation.defer)
        waiting = torch_ir.find(module, *KERNEL_OPS)
        backend, updates = compilation.backend, [op for op in waiting if UPDATE in op.attributes]
        works = [_work_of(op, compilation, updates) for op in waiting]
        taken = {copy.result for work in works for copy in work.copies}
        kept = {work.op.results[0]: work for work in works if work.op.results[0] not in taken}
        computed = torch_ir.depending_on_arguments(module) - taken
        # Maps that look independent may be in different phases.
        groups = launch_groups(
            waiting, set() if compilation.has_phases else computed, backend.most_bindings
        )
        begun: dict[ir.Value, Begun] = {}
        # An op that another kernel absorbs is erased with that, so it is dropped beforehand.
        for each in [g if isinstance(g, SharedLaunch) else kept.get(g.results[0]) for g in groups]:
            if isinstance(each, SharedLaunch):
                _lower_together(library, each, kept[each.ops[0].result].generator)
            elif each:
                _lower(library, each, compilation, begun)


class _Work(NamedTuple):
    """An op, its generator, and the copies beside it that its kernel makes needless.

    `own` is the op's problem alone. `whole` also covers the copies that it reads `through`, by
    operand, and the one that it writes `into`.
    """

    op: ir.Operation
    generator: Generator[Any, Any]
    own: Any
    whole: Any
    through: dict[int, ir.Operation]
    into: ir.Operation | None

    @property
    def copies(self) -> list[ir.Operation]:
        return [*self.through.values(), *([self.into] if self.into else [])]


def _work_of(op: ir.Operation, compilation: Compilation, updates: Sequence[ir.Operation]) -> _Work:
    own = whole = verified(op).problem()
    generator, through = compilation.backend.generator_for(own), {}
    for position, copy in enumerate(map(_copy_out_of_place, op.operands)):
        joined = copy and generator.reading_through(whole, position, _map_of(copy))
        if copy and joined and not _lies_between(updates, copy, op):
            whole, through[position] = joined, copy
    joined = (copy := _copy_into_place(op)) and generator.writing_into(whole, _map_of(copy))
    if copy and joined and not _lies_between(updates, op, copy):
        return _Work(op, generator, own, joined, through, copy)
    return _Work(op, generator, own, whole, through, None)


def _lies_between(updates: Sequence[ir.Operation], first: ir.Operation, last: ir.Operation) -> bool:
    """Return whether state changes after `first`, up to `last`, so that no read can be delayed."""
    return any(first.is_before_in_block(op) and not last.is_before_in_block(op) for op in updates)


def _lower(
    library: KernelLibrary, work: _Work, compilation: Compilation, begun: dict[ir.Value, Begun]
) -> None:
    """Lower one op. `begun` holds the reductions, by first result, that another op has started."""
    generator: Any = work.generator
    planned = as_typical(work.own)
    tuned = compilation.tuned(generator, planned) if generator.schedule_types else None
    library.tuned, library.layer = tuned is not None, layer_of(planned)
    schedule = tuned or compilation.default(generator, planned)
    if planned is not work.own:
        schedule = generator.generalized(work.own, schedule)
    operands, last = list(work.op.operands), work.into or work.op
    for position, copy in work.through.items():
        operands[position] = copy.operands[0]
    operands += [work.into.operands[-1]] if work.into else []
    most = 0 if work.copies or compilation.has_phases else compilation.backend.most_bindings
    summing = summing_for(work.op, generator, work.own, schedule, most)
    with torch_ir.before(last, work.op.location):
        operands = list(map(torch_ir.to_builtin, operands))
        if summing and begun.keys().isdisjoint([work.op.results[0], *summing.stages]):
            operands += map(torch_ir.to_builtin, summing.extras)
            results = generator.lower_with_sums(library, summing.sums, schedule, operands)
            begun |= summing.begun(results[len(work.op.results) :])
        elif started := begun.pop(work.op.results[0], None):
            results = started.finish(library, generator, work.own, operands)
        else:
            results = generator.lower(library, work.whole, schedule, operands)
        _replace(last, results)
    for op in work.op, *work.through.values():
        torch_ir.erase_with_readers(op)


def _lower_together(library: KernelLibrary, shared: SharedLaunch, generator: Any) -> None:
    """Lower several maps to one launch, at the place of the first."""
    first = next(op for op in shared.ops if not any(o.is_before_in_block(op) for o in shared.ops))
    torch_ir.hoist(shared.operands, first)
    with torch_ir.before(first, shared_location([op.location for op in shared.ops])):
        operands = list(map(torch_ir.to_builtin, shared.operands))
        for op, result in zip(
            shared.ops, generator.lower_together(library, shared.group, operands)
        ):
            _replace(op, [result])
    for op in shared.ops:
        op.erase()


def _map_of(op: ir.Operation) -> Any:
    return MapOp.read(op).problem()


def _replace(op: ir.Operation, results: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, results):
        old.replace_all_uses_with(torch_ir.from_builtin(new, torch_ir.type_of(old)))


def _copy_out_of_place(value: ir.Value) -> ir.Operation | None:
    """Return the copy that makes `value` from part of a larger tensor, if it has one reader."""
    while len(list(value.uses)) == 1 and (op := torch_ir.producer(value, "aten.view", MapOp.name)):
        if torch_ir.name_of(op) == MapOp.name:
            copy = MapOp.read(op)
            return op if copy.term.op == "operand" and not copy.target else None
        value = op.operands[0]
    return None


def _copy_into_place(op: ir.Operation) -> ir.Operation | None:
    """Return the only reader of an op's result, if that copies all of it into a larger tensor."""
    value = op.results[0]
    while len(op.results) == 1 and (user := torch_ir.only_user(value, "aten.view", MapOp.name)):
        if torch_ir.name_of(user) == MapOp.name:
            copy = MapOp.read(user)
            stored = copy.formula.stored if copy.target else None
            return user if stored is not None and stored == value else None
        value = user.result
    return None
