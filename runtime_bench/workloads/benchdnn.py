"""benchdnn's batch files and command lines: descriptors, and the options that precede them."""

import itertools
import math
import re
from collections.abc import Mapping

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads.limits import bounded_integer
from stridewise.runtime_bench.workloads.onednn_descriptor import ENTRY, Context, parse_descriptor
from stridewise.runtime_bench.workloads.outcome import (
    Broken,
    Outcome,
    Unimplemented,
    parser,
    quoted,
)

_DESCRIPTOR = re.compile(rf"(?<![^\s\"'])(?:{ENTRY}){{2}}", re.IGNORECASE)
_CHANNELS = re.compile(r"c[0-9]")
_WORD = re.compile(r'(?:"[^"]*"|[^\s"])+')
_OTHER_DRIVERS = ("pool", "ip", "bnorm", "gnorm", "lnorm", "lrn", "matmul", "resampling", "rnn")
_DEFAULTS = {
    "dir": "fwd_d",
    "dt": "f32",
    "bia-dt": "undef",
    "mb": "0",
    "stag": "any",
    "wtag": "any",
    "dtag": "any",
}
_ATTRIBUTES = ("attr-post-ops", "attr-scales", "attr-oscale", "attr-zero-points")
_OPTION = re.compile(
    rf"--(?:(?:{'|'.join([*_DEFAULTS, *_ATTRIBUTES])}|cfg|batch)="
    rf"|(?:{'|'.join(_OTHER_DRIVERS)}|conv|deconv|reset)(?!\S))",
    re.IGNORECASE,
)
# Each with whether it has a bias.
_DIRECTIONS = {
    "fwd_d": ("forward", False),
    "fwd_i": ("forward", False),
    "fwd_b": ("forward", True),
    "bwd_d": ("input_grad", False),
    "bwd_w": ("weight_grad", False),
    "bwd_wb": ("weight_grad", True),
}
_DTYPE = re.compile(r"f8_e\dm\d|[a-z]+[0-9]+")
_MAX_COMBINATIONS = 1000


class BenchdnnReader:
    """As in benchdnn, an option holds for the descriptors after it, up to `--reset`."""

    def __init__(self) -> None:
        self._options: dict[str, str] = {}

    def read_line(self, line: str) -> list[Outcome]:
        """The problems of a stripped line that is not a comment."""
        in_batch_file = line.startswith("--") and _OPTION.search(line)
        if not in_batch_file and not _has_descriptor(line):
            return []
        # A whole command, as in a script or after `__REPRO:`, starts from the defaults.
        options = self._options if in_batch_file or _DESCRIPTOR.match(line.lstrip("\"'")) else {}
        if line[0] == line[-1] and line[0] in "\"'":
            line = line[1:-1]
        outcomes: list[Outcome] = []
        for word in _WORD.findall(line):
            if word.startswith("#"):
                break
            if _DESCRIPTOR.match(descriptor := word.lstrip("\"'")):
                outcomes += _read_descriptor(descriptor.rstrip("\"',;"), options)
            elif word.startswith("--batch="):
                outcomes.append(Broken(f"{quoted(word)} is not followed; read that file itself"))
            elif _OPTION.match(word):
                _set_option(word[2:].lower(), options)
        return outcomes


def _has_descriptor(line: str) -> bool:
    # The full search is too slow for every line of a long log.
    find = _DESCRIPTOR.search if _CHANNELS.search(line.lower()) else _DESCRIPTOR.match
    return find(line) is not None


def _set_option(option: str, options: dict[str, str]) -> None:
    name, equals, value = option.partition("=")
    if equals:
        options["dt" if name == "cfg" else name] = value.strip("\"'")
    else:
        driver = options.get("driver", "conv") if name == "reset" else name
        options.clear()
        options["driver"] = driver


def _read_descriptor(descriptor: str, options: Mapping[str, str]) -> list[Outcome]:
    driver = options.get("driver", "conv")
    if driver in _OTHER_DRIVERS:
        return [Unimplemented(driver)]
    lists = [(options.get(name) or default).split(",") for name, default in _DEFAULTS.items()]
    if math.prod(map(len, lists)) > _MAX_COMBINATIONS:
        return [Broken(f"the options make more than {_MAX_COMBINATIONS} combinations")]
    has_attributes = any(map(options.get, _ATTRIBUTES))
    return [
        _parse(descriptor, driver == "deconv", has_attributes, values)
        for values in itertools.product(*lists)
    ]


@parser
def _parse(
    descriptor: str, transposed: bool, has_attributes: bool, values: tuple[str, ...]
) -> Outcome:
    kind, dtypes, bias_dtype, batch, src, weights, dst = values
    if kind not in _DIRECTIONS:
        choices = ", ".join(_DIRECTIONS).upper()
        raise InvalidValueError(f"--dir must be one of {choices}; got {quoted(kind)}")
    if not (batch.isascii() and batch.isdigit()):
        raise InvalidValueError(f"--mb must be an integer, got {quoted(batch)}")
    if not _DTYPE.match(dtypes):
        raise InvalidValueError(f"--dt must name a type such as f32, got {quoted(dtypes)}")
    direction, bias = _DIRECTIONS[kind]
    context = Context(
        transposed=transposed,
        direction=direction,
        bias=bias or bias_dtype != "undef",
        dtypes=frozenset(_DTYPE.findall(dtypes)),
        tags=(src, weights, dst),
        batch=bounded_integer("--mb", batch),
        has_attributes=has_attributes,
    )
    return parse_descriptor(descriptor, context)
