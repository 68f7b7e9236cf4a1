"""The simulator against PTX that Triton wrote."""

import re
from dataclasses import replace

import numpy as np
import pytest

from stridewise import SimulationError
from stridewise.runtime_bench.simulator import wgmma_ops

pytest.importorskip("triton")
ml_dtypes = pytest.importorskip("ml_dtypes")

from support import triton_kernels as kernels  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
M, N, K = 144, 80, 272

# The architecture, type, warps, stages, tile, and whether A and B are transposed.
PRODUCTS = [
    (80, "fp16", 4, 3, (64, 64, 32), 0, 0),
    (80, "fp16", 8, 2, (128, 64, 64), 1, 1),
    (80, "bf16", 4, 4, (32, 64, 16), 1, 0),
    (80, "bf16", 2, 3, (32, 32, 64), 0, 1),
    (80, "fp32", 4, 3, (64, 32, 16), 0, 0),
    (80, "fp32", 4, 2, (32, 64, 32), 1, 1),
    (90, "fp16", 8, 3, (128, 128, 64), 0, 0),
    (90, "fp16", 4, 4, (64, 32, 32), 0, 1),
    (90, "fp16", 4, 3, (64, 16, 16), 0, 0),
    (90, "bf16", 4, 3, (128, 32, 32), 1, 0),
    (90, "bf16", 8, 2, (64, 128, 64), 1, 1),
    (90, "fp32", 4, 3, (64, 64, 32), 0, 1),
    (90, "fp32", 4, 3, (64, 16, 16), 1, 0),
]
each_product = pytest.mark.parametrize("case", PRODUCTS, ids=str)
each_architecture = pytest.mark.parametrize("arch", [80, 90])


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def without(kernel, pattern):
    ptx, removed = re.subn(rf"\b{pattern}[^;]*;", "", kernel.ptx)
    assert removed
    return replace(kernel, ptx=ptx)


def multiply(case, removing=None, splits=1):
    """The product that the kernel gives, and the exact one."""
    arch, name, warps, stages, (rows, columns, depth), a_transposed, b_transposed = case
    kernel = kernels.compiled(
        kernels.product, f"*{name} *{name} *fp32 i32:16 i32:16 i32:16", arch, warps, stages,
        BM=rows, BN=columns, BK=depth, TA=a_transposed, TB=b_transposed, SPLITS=splits,
    )  # fmt: skip
    assert ("wgmma" if arch == 90 else "mma.sync") in kernel.ptx
    a, b = normal(M, K, dtype=DTYPES[name]), normal(K, N, dtype=DTYPES[name])
    result = np.zeros((M, N), np.float32)
    (without(kernel, removing) if removing else kernel)(
        (-(-M // rows), -(-N // columns), splits),
        (a.T if a_transposed else a).copy(),
        (b.T if b_transposed else b).copy(),
        result, M, N, K,
    )  # fmt: skip
    if name == "fp32":
        a, b = ((x.view(np.uint32) >> 13 << 13).view(np.float32) for x in (a, b))
    return result, a.astype(float) @ b.astype(float)


def softmax(removing=None):
    kernel = kernels.compiled(kernels.softmax, "*fp32 *fp32 i32", BLOCK=512)
    x = normal(5, 300)
    y = np.zeros_like(x)
    (without(kernel, removing) if removing else kernel)((5,), x, y, 300)
    return y, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


@each_product
def test_product(case):
    np.testing.assert_allclose(*multiply(case), atol=1e-4)


def test_the_products_have_every_swizzle_in_both_orders(monkeypatch):
    seen, chunk_addresses = set(), wgmma_ops.chunk_addresses

    def spy(descriptor, side, transposed):
        seen.add((descriptor >> 62, transposed))
        return chunk_addresses(descriptor, side, transposed)

    monkeypatch.setattr(wgmma_ops, "chunk_addresses", spy)
    for case in PRODUCTS[6:10]:
        multiply(case)
    assert seen == {(swizzle, order) for swizzle in (1, 2, 3) for order in (False, True)}


@each_product
def test_product_without_its_barriers(case):
    with pytest.raises(SimulationError, match="race"):
        multiply(case, removing=r"bar\.sync")


@each_product
def test_product_without_its_waits_for_copies(case):
    with pytest.raises(SimulationError, match=r"cp\.async on line \d+ and has not waited"):
        multiply(case, removing=r"cp\.async\.wait_group")


@pytest.mark.parametrize("case", [case for case in PRODUCTS if case[0] == 90], ids=str)
def test_product_without_its_waits_for_products(case):
    with pytest.raises(SimulationError, match=r"wgmma in flight|has not been waited for"):
        multiply(case, removing=r"wgmma\.wait_group")


def test_triton_is_excused_the_fence_after_copies_that_its_older_releases_lack():
    case = next(case for case in PRODUCTS if case[0] == 90)
    np.testing.assert_allclose(*multiply(case, removing=r"fence\.proxy\.async"), atol=1e-4)


def test_product_through_registers_needs_its_proxy_fence():
    one_stage = (90, "fp16", 4, 1, (64, 32, 32), 0, 0)
    np.testing.assert_allclose(*multiply(one_stage), atol=1e-4)
    with pytest.raises(SimulationError, match=r"no fence\.proxy\.async"):
        multiply(one_stage, removing=r"fence\.proxy\.async")


@pytest.mark.parametrize("case", [PRODUCTS[0], PRODUCTS[7]], ids=str)
def test_split_product_with_atomics(case):
    np.testing.assert_allclose(*multiply(case, splits=3), atol=1e-4)


def test_softmax():
    np.testing.assert_allclose(*softmax(), rtol=1e-5)


def test_softmax_without_its_barriers():
    with pytest.raises(SimulationError, match="race"):
        softmax(removing=r"bar\.sync")


def test_layer_norm():
    x, scale = normal(3, 1000, dtype=np.float16), normal(1000)
    y, exact = np.zeros_like(x), x.astype(float)
    kernels.compiled(kernels.layer_norm, "*fp16 *fp32 *fp16 i32", BLOCK=1024)(
        (3,), x, scale, y, 1000
    )
    exact -= exact.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(y, exact / exact.std(axis=1, keepdims=True) * scale, 1e-3, 1e-4)


@each_architecture
def test_causal_attention(arch):
    """Each block has its own count of steps, and on sm_90 the weights are an A in registers."""
    q, k, v = normal(3, 192, 32, dtype=np.float16)
    out = np.zeros_like(q)
    kernel = kernels.compiled(kernels.attention, "*fp16 " * 4 + "i32", arch, BM=64, BN=32, D=32)
    kernel((3,), q, k, v, out, 192)
    weights = np.tril(np.exp(q.astype(float) @ k.T / 32**0.5))
    np.testing.assert_allclose(out, weights / weights.sum(axis=1, keepdims=True) @ v, atol=2e-3)


def test_cumsum():
    x = normal(3, 1024)
    y = np.zeros_like(x)
    kernels.compiled(kernels.cumsum, "*fp32 *fp32", BLOCK=1024)((3,), x, y)
    np.testing.assert_allclose(y, x.astype(float).cumsum(axis=1), atol=1e-4)


def test_argmax():
    x, y = normal(7, 512), np.zeros(7, np.int32)
    kernels.compiled(kernels.argmax, "*fp32 *i32", BLOCK=512)((7,), x, y)
    np.testing.assert_array_equal(y, x.argmax(axis=1))


@pytest.mark.parametrize(("name", "dtype"), [("fp32", np.float32), ("fp64", np.float64)])
def test_nvidias_own_mathematics(name, dtype):
    """Its long reduction of a sine's argument has tables, local arrays, carries and a call."""
    x = normal(256, dtype=dtype) * np.logspace(0, 12, 256, dtype=dtype)
    y = np.zeros_like(x)
    kernels.compiled(kernels.exp_of_sine, f"*{name} *{name}", BLOCK=256)((1,), x, y)
    np.testing.assert_allclose(y, np.exp(np.sin(x.astype(float))), rtol=4 * np.finfo(dtype).eps)


def test_blocks_take_turns_at_a_lock():
    x, total = normal(6, 256), np.zeros(256, np.float32)
    kernel = kernels.compiled(kernels.sum_under_lock, "*fp32 *fp32 *i32", BLOCK=256)
    kernel((6,), x, total, np.zeros(1, np.int32))
    np.testing.assert_allclose(total, x.sum(axis=0), atol=1e-5)
