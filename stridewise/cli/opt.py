"""`stridewise opt`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli.common import TargetName, Tf32, Winograd
from stridewise.cli.export import CASE_SEPARATOR
from stridewise.errors import InvalidValueError


def opt(
    file: Annotated[str, typer.Argument(help="Torch-dialect MLIR, or - for standard input.")],
    passes: Annotated[
        str | None, typer.Option(help="Names of passes, with commas. By default, all of them.")
    ] = None,
    target: TargetName = None,
    winograd: Winograd = True,
    tf32: Tf32 = False,
) -> None:
    """Run passes on MLIR and print the result."""
    try:
        source = sys.stdin.read() if file == "-" else Path(file).read_text()
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not text"
        raise InvalidValueError(f"cannot read {file}: {reason}") from None

    from stridewise.runtime_bench.runtime.opening import find_target
    from stridewise.runtime_bench.runtime.precision import chosen_options, on_target

    resolved = find_target(target)
    options = on_target(chosen_options(winograd, tf32), resolved)

    from stridewise.passes.export.program import parse_module
    from stridewise.passes.transforms.base import Compilation
    from stridewise.passes.transforms.pipeline import PIPELINE, passes_named, run_passes

    steps = PIPELINE if passes is None else passes_named(re.findall(r"[^,\s]+", passes))
    for number, part in enumerate(re.split(f"(?m)^{CASE_SEPARATOR}$", source)):
        module = parse_module(part, file)
        run_passes(module, steps, Compilation(resolved, options))
        print(f"{CASE_SEPARATOR}\n{module}" if number else module)
