"""Times pretrained models, untouched, under torch.compile with our backend and with its peers."""

import argparse
import importlib
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from checkpoints import CHECKPOINTS, Use

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

OURS, EAGER = "stridewise", "eager"


def under(backend: str, use: Use) -> Callable[[], Any]:
    """Return the use with compiled `forward`s. All backends share the one model and its weights."""
    if backend == EAGER:
        return use.call
    if backend == "zentorch":
        importlib.import_module(backend)
    forwards = {each: torch.compile(each.forward, backend=backend) for each in use.compiled}

    def call() -> Any:
        for module, forward in forwards.items():
            module.forward = forward
        try:
            return use.call()
        finally:
            for module in forwards:
                del module.forward

    return call


def distance(found: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the relative error of floats, or the share of tokens that differ."""
    if not exact.is_floating_point():
        return float((found != exact).double().mean())
    return float((found.double() - exact.double()).norm() / exact.double().norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CHECKPOINTS, help=", ".join(CHECKPOINTS))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--peers", nargs="*", default=["inductor"], help="and zentorch, on AMD's")
    parser.add_argument("--freeze", action="store_true", help="for every backend")
    parser.add_argument("--seconds", type=float, default=2, help="to time each backend for")
    parser.add_argument("--kernels", action="store_true", help="print each model's profile")
    arguments = parser.parse_args()

    keep_freed_memory()
    torch.set_grad_enabled(False)
    importlib.import_module("torch._inductor.config").freezing = arguments.freeze
    # Each backend's graphs count towards the one limit.
    torch._dynamo.config.recompile_limit = 32
    peers, ratios, wrong = [EAGER, *arguments.peers], defaultdict(list), False
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, {arguments.dtype}")
    print(f"| Model | Error | Eager's | ms | x {' | x '.join(peers)} |")
    print("| --- " * (4 + len(peers)) + "|")
    for name in arguments.names:
        torch.compiler.reset()
        uses = {}
        for dtype in dict.fromkeys(("float32", arguments.dtype)):
            torch.manual_seed(0)
            uses[dtype] = CHECKPOINTS[name](getattr(torch, dtype))
        calls = {each: under(each, uses[arguments.dtype]) for each in (OURS, *peers)}
        # Errors are against eager in f32. In a narrower type, eager's own says what to expect.
        exact = uses["float32"].call()
        ours, eagers = (distance(calls[each](), exact) for each in (OURS, EAGER))
        wrong |= exact.is_floating_point() and ours > max(1e-4, 2 * eagers)
        wrong |= ours > 0 and not exact.is_floating_point() and arguments.dtype == "float32"
        for backend, call in list(calls.items()):
            try:
                call(), call()
            except Exception as error:
                warnings.warn(f"{backend} fails on {name}: {error!r:.200}", stacklevel=1)
                del calls[backend]
        times = time_in_rounds(calls, Effort(arguments.seconds), False)
        row = {p: times[p].median_us / times[OURS].median_us for p in peers if p in times}
        for peer, ratio in row.items():
            ratios[peer].append(ratio)
        cells = " | ".join(f"{row[peer]:.2f}" if peer in row else "-" for peer in peers)
        milliseconds = times[OURS].median_us / 1e3
        print(f"| {name} | {ours:.0e} | {eagers:.0e} | {milliseconds:.1f} | {cells} |", flush=True)
        if arguments.kernels:
            print(sw.profile(partial(calls[OURS])))
    means = " | ".join(f"{statistics.geometric_mean(each):.2f}" for each in ratios.values())
    print(f"| Geometric mean | | | | {means} |")
    raise SystemExit(wrong)


if __name__ == "__main__":
    main()
