"""The host's time for a warm CUDA call, on a driver whose functions return at once."""

import ctypes
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import stridewise as sw
from stridewise.machine import cpu_name
from stridewise.runtime_bench.devices.cuda_driver import Driver

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.streams import pretend_cuda

QUEUEING = (
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuMemcpyAsync",
)


class IdleDriver(Driver):
    def _function(self, name: str) -> Any:
        """libc has a function that only returns 0."""
        if name in QUEUEING:
            return ctypes.CFUNCTYPE(ctypes.c_int)(("pthread_condattr_destroy", ctypes.CDLL(None)))
        return super()._function(name)


def microseconds(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=500, repeat=21)) / 500 * 1e6


def main() -> None:
    print(
        f"{cpu_name()}\n\n| Case | Launches | us | Other calls of the driver |\n"
        + "| --- " * 4
        + "|"
    )
    conv = sw.ConvSignature((1, 16, 8, 8), (16, 16, 3, 3), dtype=torch.float16, layout="NHWC")
    cases = {"A convolution": (sw.export(conv), conv.sample_args())}
    for depth in 2, 50:
        model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth))), torch.randn(4, 16)
        cases[f"{depth} layers"] = sw.export(model, (x,)), (x,)
    kernels = {name: sw.compile(case[0], target="cuda:sm_90") for name, case in cases.items()}
    plain = torch.empty, torch.empty_strided, torch.Tensor.data_ptr
    gpu = pretend_cuda(setattr, bind=lambda mock: IdleDriver(mock.look_up, 0))
    for name, kernel in kernels.items():
        kernel(*cases[name][1])
    # No kernel runs from here on, so the mock's wrappers of these would only add time.
    torch.empty, torch.empty_strided, torch.Tensor.data_ptr = plain
    for name, kernel in kernels.items():
        args = cases[name][1]
        gpu.mock.calls.clear()
        # Two sets of arguments take turns, so that each call has addresses to rewrite.
        calls = [partial(kernel, *(tensor.clone() for tensor in args)) for _ in range(2)]
        each = microseconds(lambda calls=calls: (calls[0](), calls[1]())) / 2
        print(f"| {name} | {len(kernel.dispatches)} | {each:.1f} | {gpu.mock.calls.total()} |")


if __name__ == "__main__":
    main()
