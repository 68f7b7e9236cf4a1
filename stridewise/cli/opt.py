"""`stridewise opt`: runs passes on MLIR, in the manner of `mlir-opt`."""

import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stridewise.cli import common
from stridewise.cli.export import CASE_SEPARATOR
from stridewise.errors import InvalidValueError


def opt(
    file: Annotated[
        str | None, typer.Argument(help="Torch-dialect MLIR, or - for standard input.")
    ] = None,
    passes: common.Passes = None,
    target: common.TargetName = None,
    winograd: common.Winograd = True,
    tf32: common.Tf32 = False,
    plugins: common.Plugins = None,
    listing: Annotated[bool, typer.Option("--list", help="List the passes, and run none.")] = False,
    print_after_all: Annotated[
        bool,
        typer.Option("--print-after-all", help="Print the IR after each pass to standard error."),
    ] = False,
) -> None:
    """Run passes on MLIR and print the result, which `run` and `compile` take."""
    from stridewise.runtime_bench.devices.registry import find_target
    from stridewise.runtime_bench.runtime.precision import on_target

    resolved = find_target(target)
    options = on_target(common.asked_options(winograd, tf32, passes, plugins), resolved)

    from stridewise.passes.compiler.pipeline import NAMED_PASSES, chosen_passes, run_passes
    from stridewise.passes.ir.modules import parse_module
    from stridewise.passes.transforms.base import Compilation

    if listing:
        every = *chosen_passes(replace(options, passes=None)), *NAMED_PASSES
        for step in {each.name: each for each in every}.values():
            print(f"{step.name:24}{step.summary()}".rstrip())
        common.complain("--passes also takes default, and MLIR's own such as canonicalize and cse.")
        return
    steps = chosen_passes(options)
    for number, part in enumerate(re.split(f"(?m)^{CASE_SEPARATOR}$", _read(file))):
        module = parse_module(part, str(file))
        for step in run_passes(module, steps, Compilation(resolved, options)):
            if print_after_all:
                print(f"// -----// IR Dump After {step.name} //----- //\n{module}", file=sys.stderr)
        print(f"{CASE_SEPARATOR}\n{module}" if number else module)


def _read(file: str | None) -> str:
    if file is None:
        raise InvalidValueError("name a file of MLIR, or - for standard input")
    try:
        return sys.stdin.read() if file == "-" else Path(file).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not text"
        raise InvalidValueError(f"cannot read {file}: {reason}") from None
