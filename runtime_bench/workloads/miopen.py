"""Finds MIOpenDriver commands in the lines of a list, a script or a log.

A command starts with what MIOpenDriver calls its base argument: an op and a dtype, as `convfp16`.
"""

import itertools
import re
from collections.abc import Callable, Sequence

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads import miopen_conv, miopen_ops
from stridewise.runtime_bench.workloads.aten_ops import read_call
from stridewise.runtime_bench.workloads.outcome import (
    Broken,
    Outcome,
    Unimplemented,
    parser,
    quoted,
)

# A parser takes the base argument, the words after it, and the name of the logged call, if any.
BaseParser = Callable[[str, Sequence[str], str | None], Outcome]

PARSERS: dict[str, BaseParser] = {
    **dict.fromkeys(miopen_conv.DTYPES, miopen_conv.parse_conv),
    **miopen_ops.PARSERS,
}

# The base arguments of MIOpenDriver and its dialects. Those with no parser are skipped.
_OPS = (
    "conv|bnorm|layernorm|gemm|matmul|pool|activ|softmax|lrn|rnn|rnn_seq|ctc|dropout|tensorop|"
    "reduce|cbainfer|groupnorm|rmsnorm|addlayernorm|t5layernorm|sum|cat|argmax|adam|adamw|"
    "ampadam|ampadamw|transformersadamw|getitem|reduceextreme|reducecalculation|rope|prelu|"
    "kthvalue|glu|softmarginloss|multimarginloss|sdpa"
)
_BASE = rf"(?:{_OPS})(?:b?fp16(?:fp32)?|int8|b?fp8|fp64)?"
_KNOWN_BASE = re.compile(_BASE)
_FLAG = r"--?[^\s\d-]"
_DRIVER = re.compile(r"miopendriver(?:\.exe)?[\"']?\s+", re.IGNORECASE)
_AFTER_DRIVER = re.compile(rf"[\"']?(?:{_BASE}[\"']?\s*$|(?:\w+[\"']?\s+)?[\"']?{_FLAG})", re.I)
# Without the driver's name, `cat -n` and `sum -r` are more likely the shell's.
_BARE = re.compile(
    rf"(?<![^\s\"'])(?!cat |sum )(?:{_BASE}[\"']?\s+[\"']?{_FLAG}|^conv(?:b?fp16)?$)", re.I
)
_ANY_FLAG = re.compile(r"-(?<![^\s\"']-)")
_LEADING_FLAG = re.compile(r"[\"']?(?:-([^\s-])|--(\w+))\s+\S")
_SHAPE_FLAG = re.compile(r"(?<!\S)(?:-[ncHWkyx]|--(?:in|out|fil)_(?:[hw]|channels))\s+\d")
_LOGGED_CALL = re.compile(r"logcmd\w*|miopen(?:find)?convolution\w*")
_ATEN_OP = re.compile(r"[\"']?(aten::\w+)\s+[\"']*\[", re.IGNORECASE)
_WORD = re.compile(r"""[^\s"';]+|"[^"]*"(?![^\s;])|'[^']*'(?![^\s;])|;""")
_SHELL_TAIL = re.compile(r"#|\||\d?>|&|<|;")
_NEXT_COMMAND = re.compile(r";|\s&&\s")
# The benchmark driver of fusilli puts these options before the base argument.
_HARNESS_OPTIONS = ("--device", "--iter")


def read_line(line: str) -> list[Outcome]:
    """Return the outcome of each command in a stripped line, not a comment: usually one or none."""
    parts = _NEXT_COMMAND.split(line.partition(" #")[0]) if ";" in line or "&&" in line else [line]
    return [outcome for part in parts if (outcome := _read_command(part.strip()))]


def read_words(words: Sequence[str]) -> Outcome:
    """Parse a command typed on our own command line, where every word must belong to it."""
    for position, word in enumerate(words):
        if _DRIVER.search(word + " "):
            if stray := [word for word in words[:position] if word.startswith("--")]:
                return Broken(f"unknown flag {quoted(stray[0])}")
            return _parse(tuple(words[position + 1 :]), _logged_call(" ".join(words[:position])))
    return _parse(tuple(words), None)


def is_base_argument(word: str) -> bool:
    """Return whether a word starts a command: one of MIOpenDriver's ops, or an ATen op."""
    return bool(_KNOWN_BASE.fullmatch(word.lower()) or word.startswith("aten::"))


def split_words(command: str) -> list[str]:
    """Split a command into unquoted words, up to a comment, a pipe or a redirection."""
    words = []
    for word in _WORD.findall(command.rstrip(", \t")):
        if _SHELL_TAIL.match(word):
            break
        words.append(word.strip("\"'"))
    return words


def _read_command(line: str) -> Outcome | None:
    # Searches that ignore case are slow, so plain ones say where, or whether, to look.
    start = line.lower().find("miopendriver")
    driver = _DRIVER.search(line, start if line.isascii() else 0) if start >= 0 else None
    if driver and _AFTER_DRIVER.match(line, driver.end()):
        before, command = line[: driver.start()], line[driver.end() :]
    elif _ATEN_OP.match(line):
        return _parse_text(line, None)
    elif not _ANY_FLAG.search(line) and line.lower() not in miopen_conv.DTYPES:
        return None
    elif (bare := _BARE.search(line)) and not _is_mode_value(line, bare.start()):
        before, command = line[: bare.start()], line[bare.start() :]
    elif _starts_with_conv_flag(line):
        before, command = "", line
    elif len(_SHAPE_FLAG.findall(line)) >= 3:
        return Broken(
            f"the line has a convolution's flags but starts with {quoted(line.split()[0])}, "
            "not with a base argument such as conv; is it cut off or mistyped?"
        )
    else:
        return None
    if "[SKIP]" in before.upper():
        return Unimplemented(command.split()[0].lower(), "the line is marked [SKIP]")
    return _parse_text(command, _logged_call(before))


def _is_mode_value(line: str, position: int) -> bool:
    """Return whether the `conv` at this position is the value of `-m conv`."""
    return line[:position].rstrip(" \t\"'").lower().endswith(("-m", "--mode"))


def _starts_with_conv_flag(line: str) -> bool:
    flag = _LEADING_FLAG.match(line)
    if not flag:
        return False
    return flag[1] in miopen_conv.LETTERS.values() or (flag[2] or "").lower() in miopen_conv.LETTERS


def _logged_call(before: str) -> str | None:
    call = _LOGGED_CALL.search(before.lower())
    return call[0] if call else None


@parser
def _parse_text(command: str, logged_call: str | None) -> Outcome:
    return _dispatch(split_words(command), logged_call)


@parser
def _parse(words: tuple[str, ...], logged_call: str | None) -> Outcome:
    return _dispatch(words, logged_call)


def _dispatch(words: Sequence[str], logged_call: str | None) -> Outcome:
    while len(words) > 2 and words[0] in _HARNESS_OPTIONS:
        words = words[2:]
    if not words:
        raise InvalidValueError("the command has no base argument, such as conv")
    base, flags = ("conv", words) if words[0].startswith("-") else (words[0].lower(), words[1:])
    if base.startswith("aten::"):
        # BOO's own options may follow.
        return read_call(base, *itertools.takewhile(lambda word: not word.startswith("-"), flags))
    if base in PARSERS:
        return PARSERS[base](base, flags, logged_call)
    if not is_base_argument(base):
        raise InvalidValueError(
            f"unknown base argument {quoted(words[0])}: use one of "
            f"{', '.join(miopen_conv.DTYPES)}, bnorm, layernorm or gemm"
        )
    if base.startswith("conv"):
        return Unimplemented(base, "only f32, f16, bf16 and int8 are implemented")
    return Unimplemented(base)
