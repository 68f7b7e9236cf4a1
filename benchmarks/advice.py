"""Plants a problem in each of five models, follows the first advice, and times what it saved."""

import sys
import warnings
from typing import Any

import torch
from torch import nn

import stridewise as sw
from stridewise.machine import keep_freed_memory
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.advice import advice_for
from stridewise.runtime_bench.profiles.results import CaseResult


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).eval()


def direct(model: nn.Module, example: torch.Tensor, given: Any = None) -> CaseResult:
    return sw.profile(sw.compile(model, (example,)), (example if given is None else given,)).cases[
        0
    ]


def compiled(model: Any, x: torch.Tensor) -> CaseResult:
    torch.compiler.reset()
    call = torch.compile(model, backend="stridewise")
    return sw.profile(torch.no_grad()(lambda: call(x))).cases[0]


def copied(mended: bool) -> CaseResult:
    x = torch.randn(4096, 512)
    return direct(nn.Linear(512, 16).eval(), x, x if mended else x.T.contiguous().T)


def fell_back(mended: bool) -> CaseResult:
    model = mlp(256)

    def running_total(x: torch.Tensor) -> torch.Tensor:
        y = model(x)
        return y.exp().cumsum(1).log() if mended else y.logcumsumexp(1)

    return compiled(running_total, torch.randn(1024, 256))


def host(mended: bool) -> CaseResult:
    return compiled(mlp(32), torch.randn(8 if mended else 2, 32))


def float64(mended: bool) -> CaseResult:
    dtype = torch.float32 if mended else torch.float64
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    return direct(model.to(dtype).eval(), torch.randn(256, 256, dtype=dtype))


def other_layout(mended: bool) -> CaseResult:
    model, x = nn.Sequential(nn.Conv2d(64, 8, 1), nn.ReLU()).eval(), torch.randn(4, 64, 96, 96)
    given = x.contiguous(memory_format=torch.channels_last)
    return direct(model, given if mended else x, given)


# Each has a word that its advice must hold, and the calls that one mended call stands for.
PLANTED = [
    (copied, "copied", 1),
    (fell_back, "fell back", 1),
    (host, "host", 4),
    (float64, "float32", 1),
    (other_layout, "copied", 1),
]


def main() -> None:
    keep_freed_memory()
    warnings.simplefilter("ignore")
    faults = 0
    for run, word, calls in PLANTED:
        before, after = run(False), run(True)
        first = next(iter(advice_for(before)), None)
        saved = before.median_us - after.median_us / calls
        is_good = bool(first) and word in first.text and 0.5 <= saved / first.saves_us <= 2
        faults += not is_good
        promised = units.duration(first and first.saves_us)
        print(f"{run.__name__}: {first and first.text}")
        print(
            f"  promised {promised}, saved {units.duration(saved)}:", "ok" if is_good else "FAILS"
        )
        print("  and then:", [each.text for each in advice_for(after)], flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
