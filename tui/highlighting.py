"""Highlights MLIR and assembly a line at a time, so that only the lines in view cost anything."""

import re
from typing import Literal

from textual.content import Content, Span

from stridewise.tui.themes import MUTED

Language = Literal["mlir", "assembly"]

_NUMBER = r"(?P<number>(?<![\w.])\$?-?(?:0x[0-9a-fA-F]+|\d+(?:\.\d+)?(?:e[+-]?\d+)?)\b)"
_STRING = r'(?P<string>"[^"]*")'
_TOKENS: dict[Language, re.Pattern[str]] = {
    "mlir": re.compile(
        rf"(?P<comment>//.*)|{_STRING}|(?P<value>%[\w#$.-]+)|(?P<symbol>[@^#][\w.$]+)"
        r"|(?P<type>![\w.]+|\b(?:tensor|memref|vector|index|b?f\d+|[su]?i\d+)\b)"
        rf"|(?P<op>\b[a-z_]\w*(?:\.\w+)+|\b(?:module|return)\b)|{_NUMBER}"
    ),
    # Loose enough for x86, Arm, PTX, AMD GCN and SPIR-V.
    "assembly": re.compile(
        rf"(?P<comment>//.*|(?:^|\s)[#;] .*)|{_STRING}|(?P<symbol>^[\w.$]+:|\.L\w+)"
        r"|(?P<type>^\s*\.\w+)|(?P<op>^\s*[a-zA-Z][\w.]*|\bOp[A-Z]\w+)"
        rf"|(?P<value>%[\w.]+|\b[vsxwqdz]\d+\b|\b[vs]\[\d+:\d+\])|{_NUMBER}"
    ),
}
_STYLES = {
    "comment": f"italic {MUTED}",
    "string": "$success",
    "value": "$secondary",
    "symbol": "bold $warning",
    "type": "$success",
    "op": "$primary",
    "number": "$accent",
}


def highlighted(line: str, language: Language) -> Content:
    """Return one line of code with its tokens coloured."""
    tokens = _TOKENS[language].finditer(line)
    return Content(line, [Span(*token.span(), _STYLES[str(token.lastgroup)]) for token in tokens])
