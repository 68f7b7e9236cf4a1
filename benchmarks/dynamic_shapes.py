"""Models under `torch.compile(dynamic=True)`, at sizes that they were not compiled for.

`check` counts compiles and compares results and gradients with float64. `time` sets the one
program beside programs built for each size, and beside eager.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from dynamic_models import MODELS, Changing, build
from torch import Tensor, nn

from stridewise.machine import keep_freed_memory
from stridewise.passes.compiler import driver
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.measure.verification import MODEL_TOLERANCE

# Rounding can flip a ReLU, which moves gradients far. That depends on the input, and not the size.
DRAWS = 3


@contextmanager
def counted_compiles() -> Iterator[mock.Mock]:
    """Those that the cache answers count too."""
    with mock.patch.object(driver, "compile_identified", wraps=driver.compile_identified) as calls:
        yield calls


def compiled(model: nn.Module, dynamic: bool) -> nn.Module:
    return torch.compile(model, backend="stridewise", dynamic=dynamic, options={"strict": True})


def step(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and all the gradients as one vector."""
    result, weights = model(x), [p for p in model.parameters() if p.requires_grad]
    slopes = torch.arange(result.numel()).sin().view(result.shape).to(result.dtype)
    gradients = torch.autograd.grad(result, weights, slopes)
    return result.detach(), torch.cat([each.flatten() for each in gradients])


def errors_at(changing: Changing, fast: nn.Module, size: tuple[int, ...]) -> list[float]:
    exact = copy.deepcopy(changing.model).double()
    for _ in range(DRAWS):
        x = changing.make(*size)
        pairs = zip(step(fast, x), step(exact, x.double() if x.is_floating_point() else x))
        errors = [((found - wanted).norm() / wanted.norm()).item() for found, wanted in pairs]
        if not (errors[0] <= MODEL_TOLERANCE < errors[1]):
            break
    return errors


def check(name: str, changing: Changing, count: int) -> bool:
    fast, started = compiled(changing.model, True), time.perf_counter()
    step(fast, changing.make(*changing.example))
    seconds, worst, right = time.perf_counter() - started, [0.0, 0.0], True
    with counted_compiles() as compiles:
        for size in changing.sizes(count):
            before, errors = compiles.call_count, errors_at(changing, fast, size)
            worst = list(map(max, worst, errors))
            if compiles.call_count > before or not all(e <= MODEL_TOLERANCE for e in errors):
                print(f"{size}: {compiles.call_count - before} compiles, errors {errors}")
                right = False
    print(f"| {name} | {seconds:.0f} | {compiles.call_count} | {worst[0]:.1e} | {worst[1]:.1e} |")
    return right


@torch.no_grad()
def compare(name: str, changing: Changing, count: int) -> bool:
    model, speeds = changing.model, []
    torch._dynamo.config.recompile_limit += count
    (general := compiled(model, True))(changing.make(*changing.example))
    for size in changing.sizes(count):
        x, fixed = changing.make(*size), compiled(model, False)
        ways = {"general": general, "fixed": fixed, "eager": model}
        calls = {way: lambda run=run, x=x: run(x) for way, run in ways.items()}
        for way, call in calls.items():
            with counted_compiles() as compiles:
                call()
            if bool(compiles.call_count) != (way == "fixed"):
                raise SystemExit(f"at {size}, {way} took {compiles.call_count} compiles")
        timings = time_in_rounds(calls, Effort(seconds=0.6, rounds=3), pause=False)
        ours, *others = (timing.median_us for timing in timings.values())
        speeds.append([other / ours for other in others])
        print(size, f"{ours / 1e3:.2f} ms", *(f"{s:.2f}x" for s in speeds[-1]), file=sys.stderr)
    cells = (f"{statistics.geometric_mean(each):.2f}x | {min(each):.2f}x" for each in zip(*speeds))
    print(f"| {name} | {' | '.join(cells)} |")
    return True


COMMANDS = {
    "check": (check, "First step, s | Later compiles | Worst error | Of gradients"),
    "time": (compare, "Beside programs for each size | Worst | Beside eager | Worst"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL")
    parser.add_argument("--sizes", type=int, default=50)
    parser.add_argument("--small", action="store_true", help="cut the models down")
    parser.add_argument(
        "--smooth", action="store_true", help="put SiLU for leaky ReLU, which rounding can flip"
    )
    arguments = parser.parse_args()
    if arguments.smooth:
        nn.functional.leaky_relu = lambda x, *_: nn.functional.silu(x)
    keep_freed_memory()
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    (command, header), right = COMMANDS[arguments.command], True
    print(f"| Model | {header} |\n" + "| --- " * 5 + "|")
    for name in arguments.models:
        torch.compiler.reset()
        right &= command(name, build(name, arguments.small), arguments.sizes)
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
