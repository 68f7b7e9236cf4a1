"""Parses MIOpenDriver's flags, each of which takes one value."""

import difflib
import re
from collections.abc import Mapping, Sequence

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads.limits import bounded_integer
from stridewise.runtime_bench.workloads.outcome import quoted

_LEADING_INTEGER = re.compile(r"([+-]?[0-9]+)(?:\.0*$)?(.*)", re.DOTALL)
_FLAG = re.compile(r"--?[^\d.]")


class Flags:
    """The flag values of one command, by long name. `letters` maps long names to short ones."""

    def __init__(self, words: Sequence[str], letters: Mapping[str, str]) -> None:
        self.warnings: list[str] = []
        self._letters = letters
        self._names = {letter: name for name, letter in letters.items()}
        self._values: dict[str, str] = {}
        for position in range(0, len(words), 2):
            name = self._long_name(words[position])
            if position + 1 == len(words) or _FLAG.match(words[position + 1]):
                raise InvalidValueError(f"{self.spelling(name)} needs a value")
            self._values[name] = words[position + 1]

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def spelling(self, name: str) -> str:
        """Return a flag as messages name it, such as `-n (--batchsize)`."""
        return f"-{self._letters[name]} (--{name})"

    def text(self, name: str, default: str) -> str:
        """Return a flag's value as it was written, or `default`."""
        return self._values.get(name, default)

    def choice(self, name: str, options: Sequence[str]) -> str:
        """Return a flag's value, which must be one of `options`. The first is the default."""
        value = self.text(name, options[0])
        if value.lower() not in options:
            raise InvalidValueError(
                f"{self.spelling(name)} must be one of {', '.join(options)}; got {quoted(value)}"
            )
        return value.lower()

    def integer(self, name: str, default: int, least: int | None = None) -> int:
        """Return a flag's value as C's atoi reads it, except that no digits is an error, not 0."""
        if name not in self._values:
            return default
        value, flag = self._values[name], self.spelling(name)
        match = _LEADING_INTEGER.match(value)
        if not match:
            raise InvalidValueError(f"{flag} must be an integer, got {quoted(value)}")
        number = bounded_integer(flag, match[1])
        if match[2]:
            self.warnings.append(f"{flag} {quoted(value)} is read as {number}, as MIOpen does")
        if least is not None and number < least:
            raise InvalidValueError(f"{flag} must be at least {least}, got {number}")
        return number

    def _long_name(self, word: str) -> str:
        if not word.startswith("-") or word == "-":
            raise InvalidValueError(f"expected a flag, got {quoted(word)}")
        if word.startswith("--"):
            name, equals, _ = word[2:].lower().partition("=")
            if name in self._letters and not equals:
                return name
            if name in self._letters:
                raise InvalidValueError(f"{quoted(word)} needs a space in place of the =")
            close = difflib.get_close_matches(name[:40], self._letters, n=1, cutoff=0.8)
            hint = f"; did you mean --{close[0]}?" if close else ""
            raise InvalidValueError(f"unknown flag {quoted(word)}{hint}")
        if word[1] not in self._names:
            raise InvalidValueError(f"unknown flag {quoted(word)}")
        name = self._names[word[1]]
        if word[2:3].isdigit():
            raise InvalidValueError(f"{quoted(word)} needs a space between the flag and its value")
        if len(word) > 2:
            self.warnings.append(f"{quoted(word)} is read as {self.spelling(name)}, as MIOpen does")
        return name
