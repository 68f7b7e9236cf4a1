"""Builds the commands that run a case, or a part of it, again.

A profile may be someone else's, so its words are checked against what `run` itself records: any
others could name a file to overwrite or a library to load. A model's file runs only with the user's
consent.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from stridewise.core.targets import names_a_cpu
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.runtime_bench.profiles.results import CaseResult, Environment

_BASE = re.compile(r"(conv|bnorm|layernorm|gemm)(b?fp16)?")
_FLAG = re.compile(
    r"-[A-Za-z]|--spatial_dim|--(in|fil|pad|conv_stride|dilation|trans_output_pad)_d"
)
_VALUE = re.compile(r"[A-Za-z0-9]+(,[A-Z]+)?|[0-9]+(\.[0-9]+)?(e-[0-9]+)?")
_MODEL = re.compile(r"([^-\0][^\0]*\.py):\w+|([^-\0][^\0]*\.(?:pt2|mlir|onnx))", re.IGNORECASE)
_SIGNATURE = re.compile(r'\{"op": [^\0]*\}')
_WORD = re.compile(r"\w[\w.-]*")
# The pattern of each option's value, or None if it takes none.
_OPTIONS = {
    "--target": re.compile(r"[a-z]+(:[A-Za-z0-9][A-Za-z0-9_.+-]*)?"),
    "--device": re.compile(r"[a-z][a-z0-9-]*(://[A-Za-z0-9:-]*)?"),
    "--no-winograd": None,
    "--tf32": None,
}
_VARIANTS = {
    "--train": None,
    **dict.fromkeys(("--batch", "--module", "--dtype", "--layouts"), _WORD),
}


@dataclass(frozen=True)
class Command:
    """The arguments that run a case again, checked to be safe."""

    options: tuple[str, ...]
    workload: tuple[str, ...]

    @classmethod
    def of(cls, case: CaseResult, environment: Environment, layer: str | None = None) -> Self:
        """Return the command for a case, or for the `layer` signature of one of its dispatches."""
        options = list(environment.options)
        # The case may come from a bundle or from Python, where no option of `run` chose these.
        if case.simulated and "--device" not in options:
            options += ["--target", environment.target, "--device", "cuda-sim"]
        elif "--target" not in options and not names_a_cpu(environment.target):
            options += ["--target", environment.target]
        if case.tf32 and "--tf32" not in options:
            options.append("--tf32")
        _check_options(options, _OPTIONS)
        if layer and not _SIGNATURE.fullmatch(layer):
            raise _refusal(layer)
        return cls(tuple(options), (layer,) if layer else _workload_of(case))

    @property
    def model_file(self) -> str | None:
        """The model file that the command would load, or None if it loads none."""
        found = _MODEL.fullmatch(self.workload[0])
        return (found[1] or found[2]) if found else None

    def words(self, verb: str = "run", *more: str) -> list[str]:
        """Return the arguments that follow `stridewise`, with `more` at the end."""
        return [verb, *self.options, *self.workload, *more]

    def changed(self, option: str, value: str) -> Self:
        """Return the command with one variant option, such as `--dtype`, set to `value`."""
        _check_options((option, value), _VARIANTS)
        words = list(self.workload)
        if option in words:
            del words[(at := words.index(option)) : at + 2]
        return replace(self, workload=(*words, option, value))

    def of_module(self, path: str) -> Self:
        """Return the command that runs only the submodule at `path` of this command's model."""
        words = self.workload
        outer = f"{words[words.index('--module') + 1]}." if "--module" in words else ""
        return self.changed("--module", outer + path)


def can_be_run(case: CaseResult) -> bool:
    """Return whether a case records the command or the signature that is needed to run it."""
    return bool(case.command or "op" in (case.signature or ()))


def shell_line(arguments: Sequence[str]) -> str:
    """Return a `stridewise` command line, quoted for a shell."""
    return shlex.join(["stridewise", *arguments])


def _workload_of(case: CaseResult) -> tuple[str, ...]:
    if not can_be_run(case):
        raise UnsupportedError("The profile does not say where this case came from.")
    if not case.command:
        return (json.dumps(case.signature),)
    if case.is_whole_model and _MODEL.fullmatch(case.command[0]):
        _check_options(case.command[1:], _VARIANTS)
    else:
        _check_driver_command(case.command)
    return case.command


def _check_options(options: Sequence[str], known: Mapping[str, re.Pattern[str] | None]) -> None:
    words = iter(options)
    for option in words:
        if option not in known:
            raise _refusal(option)
        if (pattern := known[option]) and not pattern.fullmatch(value := next(words, "")):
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
        f"The profile's command holds {words[:80]!r}. Only a MIOpenDriver command or a model, and "
        f"{', '.join(_OPTIONS)}, are taken from a file."
    )


@dataclass(frozen=True)
class Request:
    """A run that the user asked for, with the heading of the dialog that shows it."""

    heading: str
    command: Command
    # The earlier result to compare the new one with.
    recorded: CaseResult | None = None
    # The options of `tune`, if tuning comes before the run.
    tuning: Sequence[str] = ()
    # A prefix for the name of a layer that is extracted from a model.
    label: str | None = None
    # What the advice that it follows said it would save.
    promised_us: float | None = None
