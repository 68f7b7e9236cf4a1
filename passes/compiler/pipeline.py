"""Chooses the passes of a compile, and runs them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from iree.compiler import ir

from stridewise.core.artifact import Options
from stridewise.errors import CompileError, InvalidValueError
from stridewise.passes.compiler.stock.generics import LeaveFoldsToIree
from stridewise.passes.compiler.stock.translation import WHOLE_PROGRAM_PASSES
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.op import verify_kernel_ops
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.fold_batch_norm import FoldBatchNorm
from stridewise.passes.transforms.foreign import MlirPass, apply_foreign, plugin_passes
from stridewise.passes.transforms.normalize_norms import NormalizeNorms
from stridewise.passes.transforms.pipeline import PIPELINE

# IREE cannot lower most of the norms that torch exports.
STOCK_PIPELINE: tuple[Pass, ...] = (FoldBatchNorm(), NormalizeNorms(), LeaveFoldsToIree())
NAMED_PASSES = (*PIPELINE, *WHOLE_PROGRAM_PASSES)


def default_passes() -> list[Pass]:
    """Return the passes that a compile runs unless it is given others, in order."""
    return list(PIPELINE)


def is_ours(step: Pass) -> bool:
    """Return whether a pass is built in, as opposed to a user's or one of MLIR's."""
    return type(step) in map(type, (*NAMED_PASSES, *STOCK_PIPELINE))


def chosen_passes(options: Options) -> list[Pass]:
    """Return the passes that the options ask for, with names resolved.

    Unless the options name the passes, those of any plugins come before the default ones.
    """
    added = [step for path in options.plugins for step in plugin_passes(Path(path))]
    known = {step.name: [step] for step in (*NAMED_PASSES, *added)} | {"default": default_passes()}
    chosen = []
    for item in (*added, *PIPELINE) if options.passes is None else options.passes:
        if isinstance(item, str):
            chosen += known.get(item) or [MlirPass(item, known)]
        elif isinstance(item, Pass):
            chosen.append(item)
        else:
            raise InvalidValueError(
                f"a pass is an instance of stridewise.Pass, or a name; got {item!r}"
            )
    return chosen


def whole_pipeline(options: Options) -> list[Pass]:
    """Return the passes to run: the chosen ones, and any required one that they leave out."""
    if options.stock:
        return list(STOCK_PIPELINE)
    chosen = chosen_passes(options)
    # A required pass that is missing goes before the next required one, or else last.
    place = len(chosen)
    for step in reversed([each for each in PIPELINE if not each.is_optional]):
        if type(step) in (kinds := list(map(type, chosen))):
            place = min(place, kinds.index(type(step)))
        else:
            chosen.insert(place, step)
    return chosen


def run_passes(
    module: ir.Module, passes: Sequence[Pass], compilation: Compilation
) -> Iterator[Pass]:
    """Run passes on `module` in place, and yield each once the IR that it left is verified."""
    with module.context:
        verify_kernel_ops(module.operation)
    for step in passes:
        with module.context, ir.Location.unknown():
            if not is_ours(step):
                apply_foreign(step, module.operation, compilation)
            else:
                try:
                    step.apply(module.operation, compilation)
                    torch_ir.erase_dead_ops(module.operation)
                    module.operation.verify()
                except ir.MLIRError as error:
                    raise CompileError(f"{step.name} left invalid IR: {error}") from None
        yield step
