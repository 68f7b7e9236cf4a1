"""Wraps each launch in an NVTX range with its module's path, so that Nsight lists it by layer."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any


def with_ranges(launch: Callable[..., int], labels: Mapping[int, str]) -> Callable[..., int]:
    """Return `launch` with ranges if a profiler listens, and torch is there to emit them.

    `labels` are by the `id` of a launch's array of arguments. Nsight sets the variable.
    """
    if not (os.environ.get("NVTX_INJECTION64_PATH") and (torch := sys.modules.get("torch"))):
        return launch

    def ranged(*args: Any) -> int:
        torch.cuda.nvtx.range_push(labels[id(args[-2])])
        try:
            return launch(*args)
        finally:
            torch.cuda.nvtx.range_pop()

    return ranged
