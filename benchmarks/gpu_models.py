"""Real architectures for GPUs, with none present. `stridewise check` times models on one.

compile: every architecture, small, for five targets, with nothing left to torch.
verify:  small ones against float64, and a training step of each.
kernels: at full size in f16 for sm_90: matrix instructions, spills, sectors and copies.
excess:  of those kernels, the five that are furthest above the least that their work needs.
"""

import argparse
import copy
import re
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from architectures import ARCHITECTURES, build
from ptx_events import SECTOR_BYTES, launches_of

import stridewise as sw
from stridewise.core.artifact import MATRIX_INSTRUCTIONS, SPILL_BYTES, plain_symbol

TARGETS = ("cuda:sm_80", "cuda:sm_90", "rocm:gfx942", "vulkan:ampere", "metal")
LEAST_ON_MATRIX_UNITS, LEAST_SECTOR_USE = 0.95, 0.9
# A launch's own latency is longer than moving this much.
LEAST_BOUND_BY_MEMORY = 2**20
# Operations for each byte, below which an H100 waits for memory without its tensor cores.
BOUND_BY_MEMORY = 20
# What an H100 SXM does in a second: bytes, f16 flops, and the instructions of a warp.
H100_BYTES, H100_FLOPS, H100_INSTRUCTIONS = 3.35e12, 989e12, 132 * 4 * 1.755e9
H100_L1_BYTES = 132 * 128 * 1.755e9
# Against float64, an error may be this many times eager's own, or else this small.
BEHIND_EAGER, SMALL_ERROR = 4, 2e-5

# Cells for a table, and whether they are good.
Rows = Iterator[tuple[list[object], bool]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--filter", default="", help="a regular expression for the architectures")
    parser.add_argument("--dtypes", nargs="+", default=["float16", "float32"])
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--devices", nargs="+", default=["cuda-sim", "vulkan"], help="to verify on")
    given, faults = parser.parse_args(), 0
    transformers.logging.set_verbosity_error()
    print("Not timed", end="\n\n")
    for name in filter(partial(re.search, given.filter), ARCHITECTURES):
        try:
            for cells, good in PARTS[given.part](name, given):
                faults += not good
                print(
                    "|",
                    " | ".join(map(str, (name, *cells, "ok" if good else "FAILS"))),
                    "|",
                    flush=True,
                )
        except sw.StridewiseError as error:
            faults += 1
            print(f"| {name} | FAILS: {error} |", flush=True)
    sys.exit(f"{faults} fail" if faults else 0)


def compiled(name: str, given: argparse.Namespace) -> Rows:
    for dtype in given.dtypes:
        program = sw.export(*build(name, True, getattr(torch, dtype)))
        counts = (len(sw.compile(program, target=target).dispatches) for target in given.targets)
        yield [dtype, *(f"{t}: {n} launches" for t, n in zip(given.targets, counts))], True


def error_of(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.double() - exact).norm() / exact.norm())


def judged(ours: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> tuple[str, bool]:
    errors = error_of(ours, exact), error_of(eager, exact)
    good = errors[0] <= max(BEHIND_EAGER * errors[1], SMALL_ERROR)
    return "error {:.1e}, eager's {:.1e}".format(*errors), good


def gradients(model: torch.nn.Module, args: Any, autocast: bool, device: str | None = None) -> Any:
    """Of a training step, without dropout, whose numbers would differ."""
    model = copy.deepcopy(model)
    for module in model.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    options = {"device": device, "strict": True}
    torch.compiler.reset()
    call = torch.compile(model, backend="stridewise", options=options) if device else model
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        result = call(*args)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    result.backward(weights.to(result.dtype))
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def widened(model: torch.nn.Module, args: Any) -> Any:
    return copy.deepcopy(model).double(), [t.double() if t.is_floating_point() else t for t in args]


def verified(name: str, given: argparse.Namespace) -> Rows:
    # The CPU's eager, which sets the bound, has no TF32.
    torch.backends.cudnn.allow_tf32 = False
    for dtype in given.dtypes:
        model, args = build(name, True, getattr(torch, dtype))
        program, (wide, wide_args) = sw.export(model, args), widened(model, args)
        for device in given.devices:
            with torch.no_grad():
                ours = sw.compile(program, device=device)(*args)
                text, good = judged(ours, model(*args), wide(*wide_args))
            yield [dtype, device, text], good
    model, args = build(name, True, torch.float32)
    exact = gradients(*widened(model, args), False)
    for device in given.devices:
        for autocast in (False, True) if device.startswith("cuda") else (False,):
            found = (gradients(model, args, autocast, each) for each in (device, None))
            text, good = judged(*found, exact)
            yield ["training" + " under autocast" * autocast, device, text], good


def sector_use(kernel: sw.Kernel, wanted: set[str]) -> dict[str, float]:
    """Of a sample of each kernel's blocks, on zeros."""
    counts = {plain_symbol(each.name): count for each, _, count in launches_of(kernel)}
    events = {name: counts[name]() for name in wanted}
    return {name: each.used_bytes / (each.sectors * SECTOR_BYTES) for name, each in events.items()}


def is_depthwise(dispatch: Any) -> bool:
    weights = next((s for s in dispatch.operands if s.name in ("filter", "weight")), None)
    return (
        dispatch.name.startswith("conv")
        and bool(weights)
        and weights.shape[1] == 1
        and dispatch.schedule.startswith("direct")
    )


def examined(name: str, given: argparse.Namespace) -> Rows:
    kernel = sw.compile(*build(name, False, torch.float16), target="cuda:sm_90")
    launches = kernel.dispatches
    products = [
        d for d in launches if re.search("conv|matmul|attention", d.name) and not is_depthwise(d)
    ]
    on_units = [d for d in products if d.resources[MATRIX_INSTRUCTIONS]]
    share = sum(d.flops for d in on_units) / sum(d.flops for d in products)
    spills = {d.name for d in launches if d.resources.get(SPILL_BYTES)}
    bound = {
        plain_symbol(d.name)
        for d in launches
        if d.bytes >= LEAST_BOUND_BY_MEMORY and (d.flops or 0) < BOUND_BY_MEMORY * d.bytes
    }
    uses = sector_use(kernel, bound)
    wasteful = {symbol: f"{use:.0%}" for symbol, use in uses.items() if use < LEAST_SECTOR_USE}
    first = launches.index(products[0])
    copies = [d for d in launches[first:] if d.kind == "copy"]
    cells = [f"{len(launches)} launches", f"{share:.1%} on matrix units", f"{len(spills)} spill"]
    weights = [
        (d.bytes, uses[symbol]) for d in launches if (symbol := plain_symbol(d.name)) in uses
    ]
    overall = sum(n for n, _ in weights) / sum(n / use for n, use in weights)
    cells += [
        f"sectors {overall:.0%} used, at least {min(uses.values()):.0%}",
        f"{len(copies)} copies",
        *spills,
        *wasteful.items(),
    ]
    yield (
        cells,
        share >= LEAST_ON_MATRIX_UNITS
        and not (spills or wasteful or (copies and name == "resnet")),
    )


def excess(name: str, given: argparse.Namespace) -> Rows:
    """The least is the time of a kernel's bytes at the bandwidth, or of its flops at the peak."""
    kernel = sw.compile(*build(name, False, torch.float16), target="cuda:sm_90")
    repeats, found = Counter(each.name for each in kernel.dispatches), []
    for each, count in {d.name: (d, count) for d, _, count in launches_of(kernel)}.values():
        events, flops = count(), each.flops or 0
        least = max(each.bytes / H100_BYTES, flops / H100_FLOPS)
        # What is read again comes from a cache, and at best from the L1.
        touched = events.sectors * SECTOR_BYTES
        moving = max(
            touched / H100_L1_BYTES, each.bytes * touched / max(events.used_bytes, 1) / H100_BYTES
        )
        ratios = events.instructions / H100_INSTRUCTIONS / least, moving / least
        found.append(((max(ratios) - 1) * least * repeats[each.name], each.name, *ratios))
    for seconds, symbol, *ratios in sorted(found, reverse=True)[:5]:
        cells = "instructions {:.1f}x".format(*ratios), f"bytes {ratios[1]:.1f}x"
        yield [symbol, *cells, f"{seconds * 1e6:.0f} us above the least"], True


PARTS = {"compile": compiled, "verify": verified, "kernels": examined, "excess": excess}

if __name__ == "__main__":
    main()
