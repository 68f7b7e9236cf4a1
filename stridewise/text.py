"""Text from users' files, made safe to show."""


def printable(text: str) -> str:
    """Spells out control characters, so that no terminal escape takes effect."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
