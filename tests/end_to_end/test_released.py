"""What a release offered keeps working. released.toml is added to, and never edited."""

import inspect
import operator
import tomllib
from pathlib import Path

import pytest
import typer

import stridewise.backend
from stridewise.cli.app import app

RELEASED = tomllib.loads(Path(__file__).with_name("released.toml").read_text())


def resolve(name):
    return operator.attrgetter(name)(stridewise)


def parameters(function):
    """Written as in a `def`, without annotations."""
    found = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in found if p.name != "self"])
    return str(bare)[1:-1]


def split(written):
    """The positional parameters in order, and the keyword-only ones."""
    positional, _, keywords = written.partition("*, ")
    return [p for p in positional.split(", ") if p], {p for p in keywords.split(", ") if p}


def commands(group=None, prefix=""):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        yield prefix + name, command
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")


def flags(command):
    names = [name for p in command.params for name in (*p.opts, *p.secondary_opts)]
    return [name for name in names if name.startswith("--")]


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_a_released_call_still_binds(name):
    were, were_keywords = split(RELEASED["calls"][name])
    are, keywords = split(parameters(resolve(name)))
    assert are[: len(were)] == were
    added = {*are[len(were) :], *keywords}
    assert were_keywords <= added
    assert all("=" in parameter for parameter in added - were_keywords)


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_a_released_attribute_is_still_there(name):
    owner = resolve(name)
    present = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
    assert set(RELEASED["attributes"][name].split()) <= present


@pytest.mark.parametrize("name", RELEASED["errors"])
def test_a_released_error_is_still_caught_as_before(name):
    bases = {base.__name__ for base in resolve(name).__mro__}
    assert set(RELEASED["errors"][name].split()) <= bases


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_still_has_its_flags(name):
    assert set(RELEASED["commands"][name].split()) <= set(flags(dict(commands())[name]))


def test_every_public_name_is_on_record():
    recorded = {name.split(".")[0] for table in RELEASED.values() for name in table}
    assert set(stridewise.__all__) <= recorded
