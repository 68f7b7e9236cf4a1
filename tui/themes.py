"""The two themes, and what each colour means."""

from textual.theme import Theme

COMPUTE = "$primary"
COPY = "$accent"
GOOD = "$success"
BAD = "$error"
DOUBTFUL = "$warning"
MUTED = "$foreground 68%"
FAINT = "$foreground 20%"

DARK = Theme(
    name="stridewise-dark",
    primary="#6cb2f7",
    secondary="#b79cf2",
    accent="#f2a65a",
    success="#7fd49b",
    warning="#e8cf6d",
    error="#f7788a",
    foreground="#d9dfeb",
    background="#12151c",
    surface="#191d27",
    panel="#232938",
    variables={"footer-key-foreground": "#6cb2f7"},
)
LIGHT = Theme(
    name="stridewise-light",
    primary="#1763b8",
    secondary="#6f42c1",
    accent="#b85c00",
    success="#1a7a3c",
    warning="#8a6a00",
    error="#c4263c",
    foreground="#1b2230",
    background="#fbfbfd",
    surface="#f1f3f7",
    panel="#e2e6ee",
    dark=False,
    variables={"footer-key-foreground": "#1763b8"},
)
