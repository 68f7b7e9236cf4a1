"""Measures what tuning gained for a whole model, by timing it before and after in alternation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from stridewise.core.artifact import Options
from stridewise.formats.bundle import contents
from stridewise.passes.compiler.driver import compile_program
from stridewise.passes.frontend.program import Program
from stridewise.passes.ir.modules import parse_module
from stridewise.passes.signatures.tensors import random_tensors
from stridewise.runtime_bench.measure.profiling import timed_call
from stridewise.runtime_bench.measure.steps import ProfiledStep
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.runtime.kernel import Kernel

_EFFORT = Effort(seconds=1, rounds=20)


class Piece(NamedTuple):
    """A program, its kernel from before tuning, and the inputs to time it on."""

    program: Program
    options: Options
    before: Kernel
    inputs: Sequence[torch.Tensor]


def whole_model(program: Program, options: Options, before: Kernel) -> Piece:
    """Return a model as one piece, on its own examples or else on random inputs."""
    examples = program.model and program.model.sample_args()
    specs = before.artifact.manifest.interface.inputs
    return Piece(program, options, before, examples or random_tensors(specs, seed=0))


def pieces_of(step: ProfiledStep) -> list[Piece]:
    """Return a piece for each compiled segment of a torch.compile step.

    Each is rebuilt from its kernel's source, which has already been through the user's passes.
    """
    pieces = []
    for part, args in step.segments:
        artifact = part.kernel.artifact
        manifest, module = artifact.manifest, parse_module(contents(artifact.source))
        program = Program.from_module(
            manifest.name, manifest.interface, module, traced=True, weights=artifact.weights
        )
        pieces.append(Piece(program, manifest.options, part.kernel, args))
    return pieces


def times_around_tuning(pieces: Sequence[Piece]) -> tuple[float, float]:
    """Recompile the pieces, and return their total microseconds before and after tuning."""
    before = after = 0.0
    for program, options, old, given in pieces:
        inputs = old.placed(given)
        artifact = compile_program(program, old.artifact.manifest.target, options)
        new = Kernel(artifact, old.device.uri)
        calls = {"before": timed_call(old, inputs), "after": timed_call(new, inputs)}
        timings = time_in_rounds(calls, _EFFORT, old.clock.needs_pause(True))
        before, after = before + timings["before"].median_us, after + timings["after"].median_us
    return before, after
