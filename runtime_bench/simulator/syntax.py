"""Splits PTX text into functions, variables and statements."""

import re
from dataclasses import dataclass, field
from math import prod

from stridewise.errors import SimulationError

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"', re.DOTALL)
_AT_TOP = re.compile(
    r"""\s*(?:
        (?P<setting>\.(?:version|target|address_size|file)\b[^\n]*)
      | (?P<section>\.section\b[^{]*\{[^}]*\})
      | (?P<function>(?:\.(?:visible|extern|weak)\s+)*\.(?:entry|func)\b[^{;]*[{;])
      | (?P<variable>[^;]+);
    )""",
    re.VERBOSE,
)
_IN_BODY = re.compile(r"\s*(?:(\.loc\b[^\n]*)|([{}]|[\w$%]+\s*:(?!:))|([^;]*);)")
_HEADER = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$%]+)\s*(?:\(([^)]*)\))?(.*)[{;]", re.DOTALL
)
_VARIABLE = re.compile(
    r"((?:\.[\w:]+\s*(?:\d+\s+)?)+)([\w$%]+)\s*((?:\[\s*\d*\s*\]\s*)*)(?:=(.*))?", re.DOTALL
)
_SPACES = ("global", "const", "shared", "local", "param")
_SCALAR = re.compile(r"[busf](8|16|32|64)")


@dataclass(frozen=True)
class Statement:
    """An instruction, a declaration, a label with its colon, or a brace."""

    line: int
    text: str

    def error(self, problem: str) -> SimulationError:
        """Return an error that names and quotes this statement, with long vectors shortened."""
        text = re.sub(r"\{([^,{}]+),(?:[^,{}]+,){7,}([^,{}]+)\}", r"{\1, ...,\2}", self.text)
        return SimulationError(f"PTX line {self.line}: {problem}\n    {' '.join(text.split())}")


@dataclass(frozen=True)
class PtxVariable:
    """A declared variable or parameter. `size` and `alignment` are in bytes."""

    statement: Statement
    name: str
    space: str
    type: str
    size: int
    alignment: int
    external: bool
    initial: tuple[str, ...]


@dataclass
class Function:
    """A kernel (.entry) or a device function (.func), with its body as unresolved statements."""

    header: Statement
    name: str
    is_kernel: bool
    results: list[PtxVariable]
    parameters: list[PtxVariable]
    directives: dict[str, tuple[int, ...]]
    body: list[Statement] = field(default_factory=list)


@dataclass
class Module:
    """A parsed PTX file."""

    target: str = ""
    # The version is 10 * major + minor, so 78 is PTX 7.8.
    version: int = 0
    variables: dict[str, PtxVariable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)


def parse(ptx: str) -> Module:
    """Split PTX text into a module's settings, variables and functions."""
    text = _COMMENT_OR_STRING.sub(lambda found: "\n" * found[0].count("\n"), ptx).rstrip("\0 \t\n")
    scanner, module = _Scanner(text), Module()
    while scanner.position < len(text):
        kind, statement = scanner.next(_AT_TOP)
        if kind == "setting":
            _apply_setting(module, statement)
        elif kind == "function":
            function = _function(statement)
            if statement.text.endswith("{"):
                function.body = scanner.body()
                module.functions[function.name] = function
        elif kind == "variable" and not statement.text.startswith(".pragma"):
            declared = variable(statement)
            module.variables[declared.name] = declared
    if not module.target:
        raise SimulationError("the PTX has no .target")
    if not module.version:
        raise SimulationError("the PTX has no .version")
    return module


def variable(statement: Statement) -> PtxVariable:
    """Parse the declaration of a variable or a parameter."""
    found = _VARIABLE.fullmatch(statement.text.strip())
    words = re.findall(r"[\w:]+", found[1]) if found else []
    space = next((word for word in words if word in _SPACES), None)
    scalar = next((word for word in words if _SCALAR.fullmatch(word)), None)
    if not (found and space and scalar):
        raise statement.error("unknown declaration")
    item = int(scalar[1:]) // 8 * next((int(w[1]) for w in words if w in ("v2", "v4")), 1)
    initial = tuple(re.findall(r"[^\s{},]+", found[4] or ""))
    count = prod(int(n) if n.strip() else len(initial) for n in re.findall(r"\[(.*?)\]", found[3]))
    # After .ptr, an alignment is that of what the parameter points to.
    own = words[: words.index("ptr")] if "ptr" in words else words
    alignment = int(own[own.index("align") + 1]) if "align" in own else item
    return PtxVariable(
        statement, found[2], space, scalar, item * count, alignment, "extern" in words, initial
    )


def _apply_setting(module: Module, statement: Statement) -> None:
    name, *values = statement.text.replace(",", " ").split()
    if name == ".target":
        if not (values and re.fullmatch(r"sm_\d+[af]?", values[0])):
            raise statement.error("unknown target")
        module.target = values[0]
    elif name == ".version":
        if not (values and re.fullmatch(r"\d+\.\d", values[0])):
            raise statement.error("unknown version")
        module.version = int(values[0].replace(".", ""))
    elif name == ".address_size" and values != ["64"]:
        raise statement.error("only 64-bit addresses are simulated")


def _function(header: Statement) -> Function:
    found = _HEADER.search(header.text)
    if not found:
        raise header.error("cannot read this function's header")
    results, parameters = (
        [variable(Statement(header.line, text)) for text in listed.split(",") if text.strip()]
        for listed in (found[2] or "", found[4] or "")
    )
    directives = {
        name: tuple(map(int, re.findall(r"\d+", values)))
        for name, values in re.findall(r"\.(\w+)([\s\d,]*)", found[5])
    }
    title = Statement(header.line, f".{found[1]} {found[3]}")
    return Function(title, found[3], found[1] == "entry", results, parameters, directives)


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0
        self._line, self._counted = 1, 0

    def next(self, pattern: re.Pattern[str]) -> tuple[str | None, Statement]:
        found = pattern.match(self.text, self.position)
        if not (found and found.lastindex):
            rest = self.text[self.position :].strip().partition("\n")[0]
            raise Statement(self._line, rest).error("the PTX ends in the middle of something")
        start = found.start(found.lastindex)
        self._line += self.text.count("\n", self._counted, start)
        self._counted, self.position = start, found.end()
        return found.lastgroup, Statement(self._line, found[found.lastindex].strip())

    def body(self) -> list[Statement]:
        """Return a function's statements, up to and including its closing brace."""
        statements, depth = [], 1
        while depth:
            _, statement = self.next(_IN_BODY)
            depth += (statement.text == "{") - (statement.text == "}")
            if statement.text and not re.match(r"\.(loc|pragma)\b", statement.text):
                statements.append(statement)
        return statements
