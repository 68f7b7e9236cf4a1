"""Text from users' files, made safe to show."""

import warnings


def printable(text: str) -> str:
    """Spells out control characters, so that no terminal escape takes effect."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shorten_warnings() -> None:
    """For our own processes, where the line of code that warned tells a user nothing."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
