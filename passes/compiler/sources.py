"""Compiles any kind of case."""

from pathlib import Path

from stridewise.passes.artifact import Artifact, Options
from stridewise.passes.compiler.driver import compile_program
from stridewise.passes.compiler.reorders import compile_reorder
from stridewise.passes.export.exporter import export_signature
from stridewise.passes.export.program import Program
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.targets import Target


def compile_source(
    source: Signature | Program, target: Target, options: Options, dump: Path | None = None
) -> Artifact:
    """From the cache, unless the folder `dump` is to get the IR and the code."""
    if isinstance(source, ReorderSignature):
        return compile_reorder(source, target, options, dump)
    program = export_signature(source) if isinstance(source, Signature) else source
    return compile_program(program, target, options, dump)
