"""Reads benchdnn's batch files and command lines: descriptors, and the options before them."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.runtime_bench.workloads.limits import bounded_integer
from stridewise.runtime_bench.workloads.onednn_descriptor import (
    ENTRY,
    DescriptorContext,
    canonical,
    parse_descriptor,
)
from stridewise.runtime_bench.workloads.onednn_tags import OtherRankError
from stridewise.runtime_bench.workloads.outcome import (
    Broken,
    Found,
    Outcome,
    SkipOp,
    Unimplemented,
    parser,
    quoted,
)

_DESCRIPTOR = re.compile(rf"(?<![^\s\"'])(?:{ENTRY}){{2}}", re.IGNORECASE)
_CHANNELS = re.compile(r"c[0-9]")
_WORD = re.compile(r'(?:"[^"]*"|[^\s"])+')
_OTHER_DRIVERS = ("pool", "ip", "bnorm", "gnorm", "lnorm", "lrn", "matmul", "resampling", "rnn")
_DEFAULTS = {
    "dir": "fwd_b",
    "dt": "f32",
    "bia-dt": "undef",
    "mb": "0",
    "stag": "any",
    "wtag": "any",
    "dtag": "any",
    "strides": "::",
}
_ATTRIBUTES = ("attr-post-ops", "attr-scales", "attr-oscale", "attr-zero-points")
_OPTION = re.compile(
    rf"--(?:(?:{'|'.join([*_DEFAULTS, *_ATTRIBUTES])}|cfg|batch|match)="
    rf"|(?:{'|'.join(_OTHER_DRIVERS)}|conv|deconv|reset)(?!\S))",
    re.IGNORECASE,
)
# Each value of --dir gives our direction, and whether there is a bias.
_DIRECTIONS = {
    "fwd_d": ("forward", False),
    "fwd_i": ("forward", False),
    "fwd_b": ("forward", True),
    "bwd_d": ("input_grad", False),
    "bwd_w": ("weight_grad", False),
    "bwd_wb": ("weight_grad", True),
}
_DTYPE = re.compile(r"f8_e\dm\d|[a-z]+[0-9]+")
_STRIDES = re.compile(r"[0-9x]*:[0-9x]*:[0-9x]*")
_GUESSED_OP = "a descriptor does not name its op, so these are read as {}; --{} chooses the other"
_MAX_COMBINATIONS = 1000


class BenchdnnDriver(NamedTuple):
    """The benchdnn driver, such as conv or deconv, with a warning if it was only guessed."""

    name: str
    warning: str | None = None

    @classmethod
    def chosen(cls, deconv: bool | None, source: str) -> "BenchdnnDriver":
        """Return the driver to assume where no option names one, from `deconv` or else the path."""
        if deconv is not None:
            return cls("deconv" if deconv else "conv")
        if any("deconv" in part.lower() for part in Path(os.path.abspath(source)).parts[-2:]):
            return cls("deconv", _GUESSED_OP.format("deconvolutions, by the file's path", "conv"))
        return cls("conv", _GUESSED_OP.format("convolutions", "deconv"))


def is_benchdnn(line: str) -> bool:
    """Return whether a stripped line, not a comment, has benchdnn's options or a descriptor."""
    if (line.startswith("--") or "benchdnn" in line) and _OPTION.search(line):
        return True
    # The full search is too slow for every line of a long log.
    find = _DESCRIPTOR.search if _CHANNELS.search(line.lower()) else _DESCRIPTOR.match
    return find(line) is not None


class BenchdnnReader:
    """A reader that keeps each option for later descriptors until `--reset`, as benchdnn does."""

    def __init__(self, driver: BenchdnnDriver) -> None:
        self._driver, self._options = driver, dict[str, str]()

    def read_line(self, line: str) -> Iterator[Outcome | Path]:
        """Yield a line's outcomes, and the path of each `--batch` file where it is to be read."""
        # A whole command, as in a script or after `__REPRO:`, starts from the defaults.
        is_command = not (line.startswith("--") or _DESCRIPTOR.match(line.lstrip("\"'")))
        outer = self._options
        if is_command:
            self._options = {}
        if line[0] == line[-1] and line[0] in "\"'":
            line = line[1:-1]
        for word in _WORD.findall(line):
            if word.startswith("#"):
                break
            if _DESCRIPTOR.match(descriptor := word.lstrip("\"'")):
                yield from _read_descriptor(descriptor.rstrip("\"',;"), self._options, self._driver)
            elif word.lower().startswith("--batch="):
                yield Path(word.partition("=")[2].strip("\"'").replace("\0", ""))
            elif _OPTION.match(word):
                _set_option(word[2:], self._options)
        if is_command:
            self._options = outer


def _set_option(option: str, options: dict[str, str]) -> None:
    name, equals, value = option.partition("=")
    if (name := name.lower()) == "match":
        options[name] = value.strip("\"'")
    elif equals:
        options["dt" if name == "cfg" else name] = value.strip("\"'").lower()
    else:
        driver = options.get("driver", "") if name == "reset" else name
        options.clear()
        options["driver"] = driver


def _read_descriptor(
    descriptor: str, options: Mapping[str, str], usual: BenchdnnDriver
) -> Iterator[Outcome]:
    driver = BenchdnnDriver(named) if (named := options.get("driver")) else usual
    lists = [(options.get(name) or default).split(",") for name, default in _DEFAULTS.items()]
    if driver.name in _OTHER_DRIVERS:
        yield Unimplemented(driver.name)
    elif math.prod(map(len, lists)) > _MAX_COMBINATIONS:
        yield Broken(f"the options make more than {_MAX_COMBINATIONS} combinations")
    else:
        has_attributes, pattern = any(map(options.get, _ATTRIBUTES)), options.get("match")
        for values in itertools.product(*lists):
            outcome = _parse(descriptor, driver, has_attributes, values)
            try:
                if not pattern or re.search(pattern, _as_printed(outcome, descriptor, values)):
                    yield outcome
            except re.error as error:
                yield Broken(f"--match is not a regular expression: {error}")


def _as_printed(outcome: Outcome, descriptor: str, values: Sequence[str]) -> str:
    """Return the text that `--match` searches: non-default options, and the full descriptor."""
    given = zip(_DEFAULTS.items(), values)
    words = [f"--{k}={v.upper() if k == 'dir' else v}" for (k, usual), v in given if v != usual]
    if isinstance(outcome, Found) and isinstance(conv := outcome.signatures[0], ConvSignature):
        descriptor = canonical(conv) + (f'n"{outcome.label}"' if outcome.label else "")
    return " ".join([*words, descriptor])


@parser
def _parse(
    descriptor: str, driver: BenchdnnDriver, has_attributes: bool, values: tuple[str, ...]
) -> Outcome:
    kind, dtypes, bias_dtype, batch, src, weights, dst, strides = (
        value or usual for value, usual in zip(values, _DEFAULTS.values())
    )
    if not _STRIDES.fullmatch(strides):
        raise InvalidValueError(f"--strides must be as 64x1x16x4::8x1x4x2, got {quoted(strides)}")
    if kind not in _DIRECTIONS:
        choices = ", ".join(_DIRECTIONS).upper()
        raise InvalidValueError(f"--dir must be one of {choices}; got {quoted(kind)}")
    if not (batch.isascii() and batch.isdigit()):
        raise InvalidValueError(f"--mb must be an integer, got {quoted(batch)}")
    if not _DTYPE.match(dtypes):
        raise InvalidValueError(f"--dt must name a type such as f32, got {quoted(dtypes)}")
    direction, bias = _DIRECTIONS[kind]
    context = DescriptorContext(
        transposed=driver.name == "deconv",
        direction=direction,
        bias=bias or bias_dtype != "undef",
        dtypes=tuple(_DTYPE.findall(dtypes)),
        tags=(src, weights, dst),
        batch=bounded_integer("--mb", batch),
        has_attributes=has_attributes,
        strides=tuple(
            tuple(bounded_integer("--strides", n) for n in each.split("x") if n)
            for each in strides.split(":")
        ),
    )
    try:
        found = parse_descriptor(descriptor, context)
    except OtherRankError:
        raise SkipOp("conv", "its tag is for another rank, and benchdnn skips that too") from None
    return found._replace(warnings=(*found.warnings, *filter(None, [driver.warning])))
