"""The options that choose among a workload's cases, alike for every command that takes one."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stridewise.errors import InvalidValueError

if TYPE_CHECKING:
    from stridewise.runtime_bench.workloads.selection import Selection


def _selection(
    pattern: Annotated[
        str | None, typer.Option("--filter", help="Keep the cases whose name has this regex.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, help="Give convolutions, or a model, this batch.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Give every case this type.")] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, help="Take this many cases, at random.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Which sample to take.")] = 0,
    layouts: Annotated[
        str | None, typer.Option(help="Take each convolution or model in these, such as NCHW,NHWC.")
    ] = None,
    deconv: Annotated[
        bool | None,
        typer.Option(
            "--deconv/--conv", help="What benchdnn's descriptors are.", show_default=False
        ),
    ] = None,
    module: Annotated[
        str | None, typer.Option(metavar="PATH", help="Take one module out of a model.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=8x128", help="The typical shape of an ONNX model's input."),
    ] = None,
    static: Annotated[
        bool, typer.Option("--static", help="Fix an ONNX model's open axes at those sizes.")
    ] = False,
) -> "Selection":
    from stridewise.runtime_bench.workloads.selection import Selection

    orders = [name.strip() for name in layouts.split(",")] if layouts else []
    shapes = dict(map(_named_shape, shape or ()))
    return Selection(pattern, batch, dtype, sample, seed, orders, deconv, module, shapes, static)


def _named_shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not (
        name and re.fullmatch(r"\d{1,10}([x,]\d{1,10})*", sizes := sizes.lower().replace(" ", ""))
    ):
        raise InvalidValueError(
            f"--shape takes a name and sizes, as in input_ids=8x128; got {text!r}"
        )
    return name.strip(), list(map(int, re.split("[x,]", sizes)))


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees the selection options in place of its `selection`."""
    options = inspect.signature(_selection).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "selection"]
    parameters = [*own, *options.values()]

    @functools.wraps(command)
    def with_options(**given: Any) -> None:
        selection = _selection(**{name: given.pop(name) for name in options})
        command(selection=selection, **given)

    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_options
