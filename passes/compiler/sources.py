"""Compiles a program or any kind of signature."""

from functools import partial
from pathlib import Path

import torch

from stridewise.core.artifact import Artifact, Options
from stridewise.core.targets import Target
from stridewise.passes.compiler.driver import compile_identified, compile_program
from stridewise.passes.compiler.reorders import compile_reorder
from stridewise.passes.frontend.exporter import export_signature
from stridewise.passes.frontend.program import Program
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.signatures.signature import Signature


def compile_source(
    source: Signature | Program, target: Target, options: Options, dump: Path | None = None
) -> Artifact:
    """Return the artifact for a program or a signature, from the cache if it is there.

    With a folder `dump`, it is compiled afresh, and that folder gets the IR and the code.
    """
    if isinstance(source, ReorderSignature):
        return compile_reorder(source, target, options, dump)
    if isinstance(source, Program):
        return compile_program(source, target, options, dump)
    # Tracing a signature only to find its key would import Dynamo, which takes seconds.
    identity = (b"", source.to_json(), str(torch.__version__))
    trace = partial(export_signature, source, target)
    return compile_identified(identity, trace, target, options, dump)
