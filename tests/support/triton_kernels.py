"""Triton kernels, compiled for a card that is absent: PTX that others wrote and that cards run."""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice

from stridewise.simulator import launch


@dataclass(frozen=True)
class Compiled:
    ptx: str
    name: str
    threads: int
    shared_bytes: int

    def __call__(self, grid, *arguments):
        scratch = (0, 0)
        return launch(
            self.ptx,
            self.name,
            (*grid, 1, 1)[:3],
            (self.threads, 1, 1),
            self.shared_bytes,
            [*arguments, *scratch],
        )


@functools.cache
def compiled(kernel, types, arch=90, warps=4, stages=3, **constants):
    """`types` has a word for each argument. Those that end in :16 are multiples of 16."""
    words = types.split()
    signature = dict(zip(kernel.arg_names, (word.removesuffix(":16") for word in words)))
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, word in enumerate(words)
        if word.startswith("*") or word.endswith(":16")
    }
    result = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", arch, 32),
        options={"num_warps": warps, "num_stages": stages},
    )
    about = result.metadata
    return Compiled(result.asm["ptx"], about.name, about.num_warps * 32, about.shared)


@triton.jit
def product(
    a, b, c, m, n, k,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    TA: tl.constexpr, TB: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    sums = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.program_id(2), tl.cdiv(k, BK), SPLITS):
        across = step * BK + tl.arange(0, BK)[None, :]
        down = step * BK + tl.arange(0, BK)[:, None]
        left = a + across * m + rows if TA else a + rows * k + across
        right = b + columns * k + down if TB else b + down * n + columns
        x = tl.load(left, (rows < m) & (across < k), 0.0)
        y = tl.load(right, (down < k) & (columns < n), 0.0)
        sums = tl.dot(x, y, sums)
    inside = (rows < m) & (columns < n)
    if SPLITS == 1:
        tl.store(c + rows * n + columns, sums.to(c.dtype.element_ty), inside)
    else:
        tl.atomic_add(c + rows * n + columns, sums.to(c.dtype.element_ty), inside)


@triton.jit
def softmax(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at, columns < width, -float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(y + at, powers / tl.sum(powers, 0), columns < width)


@triton.jit
def layer_norm(x, scale, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    centered = tl.where(inside, row - tl.sum(row, 0) / width, 0.0)
    normal = centered * tl.rsqrt(tl.sum(centered * centered, 0) / width + 1e-5)
    tl.store(y + at, normal * tl.load(scale + columns, inside), inside)


@triton.jit
def attention(q, k, v, out, length, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    features = tl.arange(0, D)
    queries = tl.load(q + rows[:, None] * D + features[None, :])
    peak = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    sums = tl.zeros((BM, D), tl.float32)
    for start in range(0, tl.minimum(length, (tl.program_id(0) + 1) * BM), BN):
        columns = start + tl.arange(0, BN)
        keys = tl.load(k + columns[None, :] * D + features[:, None])
        scores = tl.dot(queries, keys) * D**-0.5
        scores = tl.where(rows[:, None] >= columns[None, :], scores, -1e6)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        values = tl.load(v + columns[:, None] * D + features[None, :])
        sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None])
        peak = higher
    tl.store(out + rows[:, None] * D + features[None, :], sums / total[:, None])


@triton.jit
def cumsum(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.cumsum(tl.load(x + at), 0))


@triton.jit
def argmax(x, y, BLOCK: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(y + tl.program_id(0), tl.argmax(row, 0))


@triton.jit
def exp_of_sine(x, y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, libdevice.exp(libdevice.sin(tl.load(x + at))))


@triton.jit
def sum_under_lock(x, total, lock, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * BLOCK + at)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + at, tl.load(total + at) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)
