"""Each of our ops becomes launches of kernels generated for the target."""

from collections.abc import Sequence

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.ops.base import KERNEL_OPS, read_kernel_op
from stridewise.passes.ops.maps.op import MapOp
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.sizes import as_typical


class LowerToKernels(Pass):
    """Equal problems share one kernel, however many layers they serve."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        library = KernelLibrary(module, compilation.target, compilation.defer)
        waiting = torch_ir.find(module, *KERNEL_OPS)
        while waiting:
            problem = read_kernel_op(op := waiting.pop(0)).problem()
            planned = as_typical(problem)
            generator = compilation.backend.generator_for(planned)
            tuned = compilation.tuned(generator, planned) if generator.schedule_types else None
            library.tuned = tuned is not None
            schedule = tuned or compilation.default(generator, planned)
            if planned is not problem:
                schedule = generator.generalized(problem, schedule)
            copy = _copy_into_place(op)
            if copy and (place := generator.place_in(problem, MapOp.read(copy).problem())):
                with torch_ir.before(copy, op.location):
                    operands = list(map(torch_ir.to_builtin, (*op.operands, copy.operands[-1])))
                    _replace(copy, generator.lower(library, problem, schedule, operands, place))  # type: ignore[call-arg]
                waiting.remove(copy)
            else:
                with torch_ir.before(op):
                    operands = list(map(torch_ir.to_builtin, op.operands))
                    _replace(op, generator.lower(library, problem, schedule, operands))
            _erase_with_readers(op)


def _replace(op: ir.Operation, results: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, results):
        old.replace_all_uses_with(torch_ir.from_builtin(new, torch_ir.type_of(old)))


def _erase_with_readers(op: ir.Operation) -> None:
    for reader in [use.owner.operation for result in op.results for use in result.uses]:
        _erase_with_readers(reader)
    op.erase()


def _copy_into_place(op: ir.Operation) -> ir.Operation | None:
    """The only reader of its result, if that copies all of it into a larger tensor."""
    value = op.results[0]
    while len(op.results) == 1 and (user := torch_ir.only_user(value, "aten.view", MapOp.name)):
        if torch_ir.name_of(user) == MapOp.name:
            move = MapOp.read(user)
            stored = move.formula.stored if move.target else None
            return user if stored is not None and stored == value else None
        value = user.result
    return None
