"""Text from users' files, made safe to show."""

import warnings


def printable(text: str) -> str:
    """Return `text` with control characters spelled out, so that no terminal escape acts."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shorten_warnings() -> None:
    """Make this process print each warning as one line, without its source location.

    It is for our own processes, where the line of code that warned tells a user nothing.
    """
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
