"""What the kernels around the convolutions cost on sm_90, by ptxas and the simulator. Not timed.

attention: registers, spills, bank conflicts, and a step's instructions beside Triton's.
epilogues: the SASS instructions that an activation adds to a GEMM, for each element.
scaling:   the instructions of each kernel family at 8 times the work.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from dataclasses import replace

import torch
import torch.nn.functional as F
import triton
from ptx_events import count_events, launches_of
from support import triton_kernels
from support.checks import Function
from support.tensor_cores import compile_for

import stridewise as sw
from stridewise.core import artifact
from stridewise.core.targets import Target
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.cuda.heuristics import ranked_schedules
from stridewise.passes.targets.cuda.ptxas import ptxas_path
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule
from stridewise.passes.targets.cuda.targets import ptx_architecture
from stridewise.passes.targets.registry import resolve_target

TARGET, MOST_FOR_ACTIVATION, MOST_GROWTH = "cuda:sm_90", 16, 12
Rows = Iterator[tuple[list[object], bool]]
aten, randn, randint = torch.ops.aten, torch.randn, torch.randint


def attention() -> Rows:
    for depth in 64, 128:
        shape = 4, 16, 2048, depth
        for direction in "forward", "backward":
            options = {"is_causal": True, "dtype": "float16", "direction": direction}
            kernel = sw.compile(sw.AttentionSignature(*[shape] * 3, **options), target=TARGET)
            for each, ptx, count in launches_of(kernel):
                if "wgmma" not in ptx:
                    continue
                known, events = each.resources, count()
                spills = known[artifact.SPILL_BYTES]
                faults = spills, known.get(artifact.SERIALIZED_WGMMA, 0), events.loop_conflicts
                step, warps = events.step_instructions, known[artifact.WORKGROUP_SIZE] // 32
                cells = [each.name, f"{known[artifact.REGISTERS]} registers", f"step {step:.0f}"]
                cells.append("{} spilled, {} serialized, {} conflicts".format(*faults))
                is_good = not any(faults) and "mma.sync" not in ptx
                if direction == "forward":
                    tile = int(re.search(r"m64n(\d+)k16", ptx)[1])
                    theirs = tritons_step(warps, tile, depth)
                    cells.append(f"Triton's {theirs:.0f} at {warps * 16}x{tile}")
                    is_good &= step <= theirs
                yield cells, is_good


def tritons_step(warps: int, tile: int, depth: int) -> float:
    """The instructions of one warp for one more tile of keys."""
    sizes = {"BM": warps * 16, "BN": tile, "D": depth}
    types = "*fp16 *fp16 *fp16 *fp16 i32:16"
    built = triton_kernels.compiled(triton_kernels.attention, types, 90, warps, 2, **sizes)
    launch = built.ptx, built.name, (64, 1, 1), (built.threads, 1, 1), built.shared_bytes
    buffers = [range(64 * warps * 16 * depth * 2)] * 4
    few, more = (count_events(*launch, [*buffers, n * tile, 0, 0]).instructions for n in (3, 4))
    return (more - few) / 64 / warps


def sass(ptx: str) -> list[str]:
    disassembler = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        arch = ptx_architecture(resolve_target(TARGET))
        subprocess.check_call([ptxas_path(), f"-arch={arch}", "k.ptx", "-o", "k.bin"], cwd=folder)
        text = subprocess.check_output([disassembler, "-c", "k.bin"], cwd=folder, text=True)
    return [op for op in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*);", text) if "NOP" not in op]


def unfused(problem: GemmProblem, target: Target) -> TensorCoreSchedule:
    """The schedule of the bare product, so that only the epilogues differ."""
    return ranked_schedules(replace(problem, epilogue=(), formula=None), target)[0]


def epilogues() -> Rows:
    activations = {
        "gelu": F.gelu,
        "silu": F.silu,
        "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    }
    for dtype in torch.float16, torch.bfloat16:
        args = [torch.zeros(shape, dtype=dtype) for shape in ((8192, 768), (3072, 768), (3072,))]

        def code(then: Callable[..., Any], args: Any = args) -> list[str]:
            layer = Function(lambda *given: then(F.linear(*given)))
            ((_, ptx, _),) = launches_of(compile_for(layer, TARGET, unfused, args=[args]))
            return sass(ptx)

        plain = code(lambda x: x)
        for name, activation in activations.items():
            fused = code(activation)
            # Each of these takes one exponential for an element.
            each = (len(fused) - len(plain)) / sum("MUFU.EX2" in op for op in fused)
            yield [name, dtype, f"{each:.1f} instructions"], each <= MOST_FOR_ACTIVATION


def resize_gradient(dy: torch.Tensor) -> torch.Tensor:
    *outer, height, width = dy.shape
    smaller = *outer, height // 2, width // 2
    return aten.upsample_bilinear2d_backward(dy, (height, width), smaller, False)


def pool_gradient(dy: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return aten.avg_pool2d_backward(dy, x, (3, 3), (1, 1), (1, 1), False, True, None)


# Each family's function, and its arguments for n units of work.
FAMILIES: dict[str, tuple[Callable[..., Any], Callable[[int], Any]]] = {
    "sort": (torch.sort, lambda n: [randn(2048 * n)]),
    "top-k": (lambda x: x.topk(40), lambda n: [randn(2048 * n)]),
    "index_add": (
        lambda x, at, y: x.index_add(0, at, y),
        lambda n: [randn(256 * n, 8), randint(256 * n, (1024 * n,)), randn(1024 * n, 8)],
    ),
    "scatter_add to one place": (
        lambda x, at, y: x.scatter_add(0, at, y),
        lambda n: [randn(2048 * n), randint(1, (2048 * n,)), randn(2048 * n)],
    ),
    "embedding gradient": (
        lambda dy, at: aten.embedding_dense_backward(dy, at, len(at), -1, False),
        lambda n: [randn(1024 * n, 16), randint(1024 * n, (1024 * n,))],
    ),
    "resize gradient": (resize_gradient, lambda n: [randn(1, 4, 32, 32 * n)]),
    "pool gradient": (pool_gradient, lambda n: [*randn(2, 1, 4, 32, 32 * n)]),
    "cumsum": (lambda x: x.cumsum(0), lambda n: [randn(4096 * n)]),
    "softmax": (lambda x: x.softmax(-1), lambda n: [randn(4, 2048 * n)]),
    "transpose": (lambda x: x.T.contiguous(), lambda n: [randn(64, 128 * n)]),
    "matmul": (torch.matmul, lambda n: [randn(256 * n, 256).half(), randn(256, 128).half()]),
    "convolution": (F.conv2d, lambda n: [randn(n, 16, 16, 16).half(), randn(32, 16, 3, 3).half()]),
}


def scaling() -> Rows:
    for name, (function, arguments) in FAMILIES.items():
        counts = []
        for args in map(arguments, (1, 8)):
            kernel = sw.compile(Function(function), args, target=TARGET, device="cuda-sim")
            kernel(*args)
            counts.append(sum(each.instructions for each in kernel.session.counters))
        growth = counts[1] / counts[0]
        yield [name, f"{growth:.1f}x", f"{len(kernel.dispatches)} launches"], growth <= MOST_GROWTH


def main() -> None:
    parts, faults = {each.__name__: each for each in (attention, epilogues, scaling)}, 0
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    for cells, is_good in parts[parser.parse_args().part]():
        print("|", " | ".join(map(str, (*cells, "ok" if is_good else "FAILS"))), "|", flush=True)
        faults += not is_good
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
