"""The command that runs one case again.

A profile may be someone else's, so its words are checked against what `run` itself records: any
others could name a Python file to execute, a file to overwrite or a library to load.
"""

import re
import shlex
from collections.abc import Sequence

from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.runtime_bench.profiles.results import CaseResult, Environment

_BASE = re.compile(r"(conv|bnorm|layernorm|gemm)(b?fp16)?")
_FLAG = re.compile(
    r"-[A-Za-z]|--spatial_dim|--(in|fil|pad|conv_stride|dilation|trans_output_pad)_d"
)
_VALUE = re.compile(r"[A-Za-z0-9]+(,[A-Z]+)?|[0-9]+(\.[0-9]+)?(e-[0-9]+)?")
# Each option's value, or None if it takes none.
_OPTIONS = {
    "--target": re.compile(r"[a-z]+(:[A-Za-z0-9][A-Za-z0-9_.+-]*)?"),
    "--device": re.compile(r"[a-z][a-z0-9-]*(://[A-Za-z0-9:-]*)?"),
    "--no-winograd": None,
    "--tf32": None,
}


def run_arguments(case: CaseResult, environment: Environment) -> list[str]:
    """The words after `stridewise`."""
    if not case.command:
        raise UnsupportedError("No MIOpenDriver command describes this case.")
    _check_driver_command(case.command)
    options = list(environment.options)
    # The case may come from a bundle or from Python, where no option of `run` chose these.
    if case.simulated and "--device" not in options:
        options += ["--target", environment.target, "--device", "cuda-sim"]
    if case.tf32 and "--tf32" not in options:
        options.append("--tf32")
    _check_options(options)
    return ["run", *options, *case.command]


def shell_line(arguments: Sequence[str]) -> str:
    return shlex.join(["stridewise", *arguments])


def _check_options(options: Sequence[str]) -> None:
    words = iter(options)
    for option in words:
        if option not in _OPTIONS:
            raise _refusal(option)
        if (pattern := _OPTIONS[option]) and not pattern.fullmatch(value := next(words, "")):
            raise _refusal(f"{option} {value}")


def _check_driver_command(command: Sequence[str]) -> None:
    base, *rest = command
    # A word on its own could name a file.
    if not _BASE.fullmatch(base) or not rest or len(rest) % 2:
        raise _refusal(" ".join(command))
    for flag, value in zip(rest[::2], rest[1::2]):
        if not (_FLAG.fullmatch(flag) and _VALUE.fullmatch(value)):
            raise _refusal(f"{flag} {value}")


def _refusal(words: str) -> InvalidValueError:
    return InvalidValueError(
        f"The profile's command holds {words[:80]!r}. Only a MIOpenDriver command and "
        f"{', '.join(_OPTIONS)} are taken from a file."
    )
