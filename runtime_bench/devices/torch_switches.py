"""Changes torch's TF32 and cuDNN settings for a fair comparison, and restores them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from stridewise.core.artifact import Options

_backends: Any = torch.backends


def torch_tf32_settings() -> tuple[bool, bool]:
    """Return whether torch allows TF32 in convolutions, and whether it does in matmuls.

    This reads `fp32_precision`. `allow_tf32` sets that too, and reading `allow_tf32` raises once a
    program has set only `fp32_precision`.
    """
    conv, matmul = _backends.cudnn.conv, _backends.cuda.matmul
    return conv.fp32_precision == "tf32", matmul.fp32_precision == "tf32"


@contextmanager
def fair_torch(options: Options) -> Iterator[None]:
    """Let cuDNN search for its best algorithm, and let torch use TF32 only where we may."""
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, True
    try:
        with torch_switched_like(options):
            yield
    finally:
        cudnn.benchmark = before


@contextmanager
def torch_switched_like(options: Options) -> Iterator[None]:
    """Make torch's TF32 settings match `options` within this context."""
    cudnn, matmul = _backends.cudnn, _backends.cuda.matmul
    convs, matmuls = torch_tf32_settings()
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
    """Set both `old.allow_tf32` and each `fp32_precision` in `new`, and record how to undo it.

    The old flag is left alone if the program has already set the two kinds apart.
    """
    for each in new:
        undo.callback(_restore, each, each.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(setattr, old, "allow_tf32", old.allow_tf32)
        old.allow_tf32 = allowed
    for each in new:
        each.fp32_precision = "tf32" if allowed else "ieee"


def _restore(switch: Any, precision: str) -> None:
    """Restore a precision. A setting that inherited from a more general one inherits again."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
