"""Finds the kernels to tune in a model, and measures what tuning gained for the whole model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stridewise.cli.inputs import models_among, models_to_train
from stridewise.cli.progress import Steps
from stridewise.cli.tuning_report import print_gain
from stridewise.core.artifact import Options
from stridewise.core.targets import Target
from stridewise.errors import InvalidValueError
from stridewise.passes.compiler.driver import compile_program
from stridewise.passes.frontend.examples import Example
from stridewise.progress import doing
from stridewise.runtime_bench.measure.training import training_step
from stridewise.runtime_bench.runtime.kernel import Kernel
from stridewise.runtime_bench.runtime.precision import on_target
from stridewise.runtime_bench.tuning.discovery import tasks_in
from stridewise.runtime_bench.tuning.gains import Piece, pieces_of, times_around_tuning, whole_model
from stridewise.runtime_bench.tuning.tasks import Task
from stridewise.runtime_bench.workloads.selection import Selection


def read_for_tuning(
    words: Sequence[str],
    selection: Selection,
    target: Target,
    device: str | None,
    asked: Options,
    train: bool,
) -> tuple[dict[str, list[Piece]], list[Task]]:
    """Return each variant's compiled pieces by name, and the tuning tasks that `--filter` keeps."""
    options, models = on_target(asked, target), dict[str, list[Piece]]()
    read_models = models_to_train if train else models_among
    for variant in read_models(words, replace(selection, pattern=None)):
        if train and isinstance(example := variant.model, Example):
            with training_step(example, target, device, options) as step:
                models[example.name] = pieces_of(step)
        else:
            program = variant.export()
            before = Kernel(compile_program(program, target, options), device)
            models[program.name] = [whole_model(program, options, before)]
    found = [
        (task, name)
        for name, pieces in models.items()
        for piece in pieces
        for task in tasks_in(piece.program, 1, target, piece.options)
    ]
    kept = [t for t, name in found if any(map(selection.matches, (name, t.label, *t.modules)))]
    if found and not kept:
        raise InvalidValueError("--filter matches no module with a convolution or a matmul")
    return models, kept


def report_gains(models: Mapping[str, Sequence[Piece]], graphs_only: bool) -> None:
    """Time each model with its kernels from before and after tuning, and print the speed-up."""
    for name, pieces in models.items():
        with Steps(0, long=True):
            doing(f"Timing {name}, before and after")
            times = times_around_tuning(pieces)
        print_gain(name, *times, graphs_only)
