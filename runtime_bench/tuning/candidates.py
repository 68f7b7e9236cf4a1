"""Finds a program's tunable problems, lists schedules to try for each, and compiles them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import Artifact, Options
from stridewise.core.sizes import as_typical
from stridewise.core.targets import Target
from stridewise.core.weights import Weights
from stridewise.passes.compiler.pipeline import run_passes, whole_pipeline
from stridewise.passes.compiler.standalone import compile_launches
from stridewise.passes.frontend.program import Program
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.frozen import weight
from stridewise.passes.ir.launch import KernelLibrary
from stridewise.passes.ir.locations import origin_of
from stridewise.passes.ir.modules import parse_module
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.kernels.generator import schedule_to_text
from stridewise.passes.kernels.op import KERNEL_OPS, read_kernel_op
from stridewise.passes.signatures.tensors import bytes_of
from stridewise.passes.targets.registry import backend_for
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.lower_to_kernels import LowerToKernels
from stridewise.runtime_bench.tuning.operands import frozen_position, sample_operands


def problems_in(
    program: Program, target: Target, options: Options
) -> dict[GemmProblem, list[str | None]]:
    """Map each distinct tunable problem in a program to the module of each layer that uses it."""
    module, compilation = parse_module(program.bytecode, program.name), Compilation(target, options)
    pipeline = whole_pipeline(options)
    passes = itertools.takewhile(lambda step: not isinstance(step, LowerToKernels), pipeline)
    list(run_passes(module, list(passes), compilation))
    found: dict[Any, list[str | None]] = {}
    with module.context:
        for op in torch_ir.find(module.operation, *KERNEL_OPS):
            problem = as_typical(read_kernel_op(op).problem())
            if compilation.backend.generator_for(problem).schedule_types:
                found.setdefault(problem, []).append(origin_of(op.location)[0])
    return found


def first_schedules(problem: GemmProblem, target: Target, options: Options) -> list[str]:
    """Return the default schedule, and then others of different kinds, most promising first."""
    generator = backend_for(target, options).generator_for(problem)
    schedules = generator.default(problem), *generator.starts(problem)
    return list(dict.fromkeys(map(schedule_to_text, schedules)))


def nearby_schedules(
    problem: GemmProblem, target: Target, options: Options, text: str
) -> list[str]:
    """Return the neighbours of the schedule `text` in the generator's search space."""
    generator = backend_for(target, options).generator_for(problem)
    return list(map(schedule_to_text, generator.neighbours(problem, generator.read_schedule(text))))


def mixed_schedules(problem: GemmProblem, target: Target, options: Options) -> Iterator[str]:
    """Yield a mix of other kinds of schedule and the default's neighbours, the default first.

    This serves a bundle's search, whose candidates are chosen before any is timed.
    """
    first = first_schedules(problem, target, options)
    neighbours = nearby_schedules(problem, target, options, first[0])
    nearby = [text for text in neighbours if text not in first]
    while first or nearby:
        yield from (queue.pop(0) for queue in (first, first, nearby) if queue)


def compile_candidate(
    problem: GemmProblem, target: Target, options: Options, text: str
) -> Artifact:
    """Compile a problem alone under the schedule `text`.

    A frozen filter becomes a weight of the program, and so is packed at load.
    """
    frozen = frozen_position(problem, target)
    generator = backend_for(target, options).generator_for(problem)

    def launch(library: KernelLibrary, operands: list[ir.Value]) -> Sequence[ir.Value]:
        if frozen is not None:
            spec = problem.operands[frozen]
            filter = weight("filter", torch_ir.tensor_type(spec.memory_shape, spec.dtype))
            operands.insert(frozen, torch_ir.to_builtin(filter))
        return generator.lower(library, problem, generator.read_schedule(text), operands)

    inputs = [spec for position, spec in enumerate(problem.operands) if position != frozen]
    weights = None
    if frozen is not None:
        memory = problem.operands[frozen].permutation(sample_operands(problem)[frozen])
        weights = Weights.of({"filter": bytes_of(memory)})
    return compile_launches(problem.label, inputs, problem.result, target, launch, weights)
