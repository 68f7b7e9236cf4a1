"""A module that needs nothing of ours to run: buffer views in and out, and its weights inside."""

from stridewise.core.artifact import Artifact
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.formats.bundle import contents
from stridewise.passes.frontend.program import Program
from stridewise.passes.ir.modules import WRAPPED, graph_of, parse_module


def plain_program(artifact: Artifact) -> Program:
    """Return the program from which an artifact's `.vmfb` is compiled, or raise."""
    manifest = artifact.manifest
    if artifact.is_stripped:
        raise InvalidValueError(f"{manifest.name} was stripped of its IR, which a .vmfb is made of")
    if manifest.sizes:
        raise UnsupportedError(f"a .vmfb has static shapes, but {manifest.name} has dynamic ones")
    module = parse_module(contents(artifact.source), manifest.name)
    if not (graph := graph_of(module.operation)) or graph.attributes["sym_name"].value == WRAPPED:
        raise UnsupportedError("a .vmfb cannot be made of IR that externalize-buffers has run on")
    return Program.from_module(manifest.name, manifest.interface, module, weights=artifact.weights)
