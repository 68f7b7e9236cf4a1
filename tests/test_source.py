"""The source stays readable: its names are distinct, and what is public is documented."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("passes", "runtime_bench", "tui", "stridewise")
FILES = {path.resolve() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
TREES = {path.relative_to(ROOT.resolve()): ast.parse(path.read_text()) for path in FILES}
CLASSES = [node for tree in TREES.values() for node in ast.walk(tree) if type(node) is ast.ClassDef]
BY_NAME = {node.name: node for node in CLASSES}


def inherited(owner):
    """The names of the methods that a class has from bases of ours."""
    bases = (ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in owner.bases)
    for base in (BY_NAME[name] for name in bases if name in BY_NAME and name != owner.name):
        yield from (getattr(node, "name", None) for node in base.body)
        yield from inherited(base)


def undocumented(parent):
    known = {*inherited(parent)} if isinstance(parent, ast.ClassDef) else ()
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if not (node.name.startswith("_") or node.name in known or ast.get_docstring(node)):
                yield node.name
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield from undocumented(node)


def test_every_module_and_public_name_has_a_docstring():
    assert not [path for path, tree in TREES.items() if not ast.get_docstring(tree)]
    assert not [f"{path}: {name}" for path, tree in TREES.items() for name in undocumented(tree)]


def test_few_class_names_stand_twice():
    repeated = [name for name, count in Counter(node.name for node in CLASSES).items() if count > 1]
    assert len(repeated) <= 5, repeated
