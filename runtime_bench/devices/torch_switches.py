"""torch's own settings, moved for a fair comparison and put back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from stridewise.core.artifact import Options

_backends: Any = torch.backends


def torchs_switches() -> tuple[bool, bool]:
    """For convolutions and for matrix products.

    `allow_tf32` sets these too, and reading it raises once a program has set only these.
    """
    return (
        _backends.cudnn.conv.fp32_precision == "tf32",
        _backends.cuda.matmul.fp32_precision == "tf32",
    )


@contextmanager
def fair_torch(options: Options) -> Iterator[None]:
    """cuDNN may search for its best algorithm, and torch may use TF32 only where we may."""
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, True
    try:
        with torch_switched_like(options):
            yield
    finally:
        cudnn.benchmark = before


@contextmanager
def torch_switched_like(options: Options) -> Iterator[None]:
    cudnn, matmul = _backends.cudnn, _backends.cuda.matmul
    convs, matmuls = torchs_switches()
    with ExitStack() as undo:
        if convs != options.tf32_convs:
            _switch(undo, cudnn, [cudnn.conv, cudnn.rnn], options.tf32_convs)
        if matmuls != options.tf32_matmuls:
            # The old flag cannot tell "medium" from "high".
            with suppress(RuntimeError):
                if torch.get_float32_matmul_precision() == "medium":
                    undo.callback(torch.set_float32_matmul_precision, "medium")
            _switch(undo, matmul, [matmul], options.tf32_matmuls)
        yield


def _switch(undo: ExitStack, old: Any, new: list[Any], allowed: bool) -> None:
    """Both kinds of switch move together, unless the program has already set them apart."""
    for each in new:
        undo.callback(_restore, each, each.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(setattr, old, "allow_tf32", old.allow_tf32)
        old.allow_tf32 = allowed
    for each in new:
        each.fp32_precision = "tf32" if allowed else "ieee"


def _restore(switch: Any, precision: str) -> None:
    """One that followed a more general switch goes on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
