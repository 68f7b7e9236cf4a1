"""Loads the model that a WORKLOAD names, in the variants that the options ask for."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stridewise.errors import InvalidValueError
from stridewise.passes.frontend import variants
from stridewise.passes.frontend.examples import Example
from stridewise.passes.frontend.model_files import read_model
from stridewise.passes.frontend.program import Program
from stridewise.progress import doing
from stridewise.runtime_bench.workloads.selection import Selection


class Variant(NamedTuple):
    """A model with one choice of batch size, submodule, dtype and layout."""

    model: Example | Program
    # The words after `stridewise run` that give it alone.
    command: tuple[str, ...]

    def export(self) -> Program:
        """Return the model as a program, tracing it if it is a torch module."""
        if isinstance(self.model, Program):
            return self.model
        doing(f"Tracing {self.model.name}")
        with redirect_stdout(sys.stderr):
            return self.model.export()

    def for_training(self) -> "Variant":
        """Return this variant with the name and the command of its training step."""
        if isinstance(self.model, Program):
            raise InvalidValueError("--train needs a torch module, and a .mlir holds none")
        name = f"{self.model.name} training step"
        return Variant(replace(self.model, name=name), (*self.command, "--train"))


def read_variants(
    word: str, path: Path, factory: str | None, asked: Selection
) -> Sequence[Variant]:
    """Load a model, apply the options in `asked`, and return a variant for each layout."""
    doing(f"Reading {word}")
    sizes = {"batch": asked.batch, "shapes": asked.shapes, "is_static": asked.is_static}
    model, command = read_model(path, factory, **sizes), [word]
    if asked.shapes and not getattr(model, "names", None):
        raise InvalidValueError("--shape is for an .onnx file")
    for name, shape in asked.shapes.items():
        command += ["--shape", f"{name}={'x'.join(map(str, shape))}"]
    command += ["--static"] * bool(asked.is_static and getattr(model, "names", None))
    if isinstance(model, Program):
        return asked.among([Variant(model, (word,))], lambda each: (each.model.name, None))
    if asked.batch:
        model = variants.with_batch(model, asked.batch)
        command += ["--batch", str(asked.batch)]
    if asked.module:
        with redirect_stdout(sys.stderr):
            model = variants.taken_out(model, asked.module)
        command += ["--module", asked.module]
    if asked.dtype:
        model = variants.with_dtype(model, asked.dtype)
        command += ["--dtype", asked.dtype]
    found = [
        Variant(variants.with_layout(model, layout), (*command, "--layouts", layout))
        for layout in dict.fromkeys(map(str.upper, asked.layouts))
    ]
    return asked.matching(found or [Variant(model, tuple(command))], lambda v: (v.model.name, None))
