"""Compiles the ragged reorder: a program of one op, whose sizes are all dynamic."""

import functools
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import Artifact, Interface, Options
from stridewise.core.dtypes import I32
from stridewise.core.targets import Target
from stridewise.passes.compiler.driver import compile_identified
from stridewise.passes.compiler.standalone import program_of
from stridewise.passes.frontend.program import Program
from stridewise.passes.ir.terms import constant
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.ragged.generator import RaggedGenerator
from stridewise.passes.kernels.ragged.problem import (
    SYMBOLS,
    ReorderOp,
    ReorderProblem,
    symbol_values,
    symbolic_sizes,
)
from stridewise.passes.signatures.reorder import Reordering, ReorderSignature
from stridewise.passes.targets.registry import backend_for


@functools.cache
def compile_reordering(
    kind: Reordering, target: Target, dump: Path | None = None
) -> tuple[Artifact, RaggedGenerator[Any]]:
    """Return the binary that serves every shape, and the generator that splits each call's work."""
    problem = ReorderProblem(kind, symbolic_sizes())
    generator = backend_for(target).generator_for(problem)
    assert isinstance(generator, RaggedGenerator)
    program = functools.partial(_program, problem)
    return compile_identified((b"", kind), program, target, Options(), dump), generator


def compile_reorder(
    signature: ReorderSignature, target: Target, options: Options, dump: Path | None = None
) -> Artifact:
    """Return the shared binary, with a manifest that is specialized to the signature's shape."""
    kind, shape = signature.reordering(optimized=not options.baseline), signature.shape
    shared, generator = compile_reordering(kind, target, dump)
    sizes = map(int, symbol_values(shape, generator.work_split(kind, shape)))
    manifest = replace(
        shared.manifest.specialized_at(sizes),
        name=signature.name,
        options=options.without_passes(),
        interface=Interface(signature.arguments, signature.results),
        signature=signature.to_json(),
        # Its streaming stores rely on this.
        alignment=64,
    )
    return replace(shared, manifest=manifest)


def _program(problem: ReorderProblem) -> Program:
    def reorder(module: ir.Operation, inputs: list[ir.Value]) -> list[ir.Value]:
        operands = *inputs, Operands().tabulate(constant(0, I32), [1])
        return ReorderOp(operands=operands, sizes=problem.sizes, **asdict(problem.kind)).emit_all()

    *inputs, results, faults = problem.words().values()
    interface = Interface(tuple(inputs), (results, faults), symbols=SYMBOLS)
    return program_of(problem.kind.name, interface, reorder)
