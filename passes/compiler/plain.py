"""A module that needs nothing of ours to run: buffer views in and out, and its weights inside."""

from dataclasses import replace
from pathlib import Path

from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.files import replacing
from stridewise.passes.archive import contents
from stridewise.passes.artifact import Artifact
from stridewise.passes.compiler.driver import compile_program
from stridewise.passes.export.program import Program
from stridewise.passes.ir.modules import WRAPPED, graph_of, parse_module


def write_plain_module(path: Path, artifact: Artifact) -> None:
    """It is compiled anew from the artifact's IR, with the same options and tunings."""
    manifest = artifact.manifest
    if artifact.is_stripped:
        raise InvalidValueError(f"{manifest.name} was stripped of its IR, which a .vmfb is made of")
    if manifest.sizes:
        raise UnsupportedError(f"a .vmfb has fixed sizes, and those of {manifest.name} change")
    module = parse_module(contents(artifact.source), manifest.name)
    if not (graph := graph_of(module.operation)) or graph.attributes["sym_name"].value == WRAPPED:
        raise UnsupportedError("a .vmfb cannot be made of IR that externalize-buffers has run on")
    program = Program.from_module(
        manifest.name, manifest.interface, module, weights=artifact.weights
    )
    plain = compile_program(program, manifest.target, replace(manifest.options, plain=True))
    with replacing(path) as draft:
        draft.write_bytes(plain.binary)
