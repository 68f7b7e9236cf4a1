"""Quantized signatures and models."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from support.checks import DEVICES, assert_matches_float64, compile_with, invoke
from support.integers import integer_fault, integer_faults_by_seed
from support.onnx_text import assert_agrees, saved
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw
from stridewise.passes.frontend.quantizing import dequantize, nibbles, quantize
from stridewise.passes.targets.cpu.heuristics import choose_cpu_schedule
from stridewise.runtime_bench.devices.registry import find_target

F32, U8, I8, FP8 = torch.float32, torch.uint8, torch.int8, torch.float8_e4m3fn
DENSE = sw.ConvSignature(
    (1, 64, 12, 12), (32, 64, 3, 3), padding=1, dtype=I8, layout="NHWC", unsigned_input=True
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def codes(*shape, dtype=I8):
    return torch.randint(256, shape, dtype=U8).view(dtype)


@pytest.mark.parametrize(
    ("target", "device"),
    [
        ("cpu", None),
        pytest.param("vulkan", None, marks=pytest.mark.vulkan),
        ("cuda:sm_90", "cuda-sim"),
        ("cuda:sm_80", "cuda-sim"),
    ],
)
def test_random_signatures_are_exact(target, device):
    assert not integer_faults_by_seed(target, range(1, 11 if target == "cpu" else 5), device)


@pytest.mark.parametrize("without", ["vnni", "vnni|avx2|avx512"])
def test_processors_with_fewer_instructions(without):
    host = find_target("cpu")
    target = replace(host, features=tuple(f for f in host.features if not re.search(without, f)))
    # With no dot instruction at all, quads are emulated. So they are tested where VNNI is absent.
    planned = (
        target
        if target.has_integer_dot
        else replace(target, features=(*target.features, "avxvnni"))
    )
    for signature in DENSE, replace(DENSE, input_shape=(1, 7, 5, 9), weight_shape=(9, 7, 1, 2)):
        kernel = compile_with(
            signature, target, lambda own: choose_cpu_schedule(own, planned, True)
        )
        assert not integer_fault(signature, kernel)


@pytest.mark.parametrize("target", ["cpu:znver4", "cpu:alderlake", "cuda:sm_90"])
def test_the_instructions(target):
    pointwise = replace(
        DENSE, input_shape=(8, 256, 28, 28), weight_shape=(256, 256, 1, 1), padding=0
    )
    kernel = sw.compile(pointwise, target=target)
    wanted = r"wgmma.*s32\.[su]8\.[su]8" if "cuda" in target else "vpdpbusd"
    has_it = "cuda" in target or find_target(target).has_vnni
    assert has_it == any(
        re.search(wanted, each.assembly) for each in kernel.artifact.manifest.listings.values()
    )


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_converts_as_torch_does(device):
    every = torch.arange(256, dtype=U8)
    given = every.view(FP8), every.view(torch.float8_e5m2)
    floats = torch.cat([given[1].float() * factor for factor in (1, 1.0625, 1.125, 1.19)])

    def convert(a, b, x):
        return a.float(), b.float(), x.to(a.dtype), x.to(b.dtype), x.to(a.dtype).float() + 1

    found = sw.compile(convert, (*given, floats), device=device)(*given, floats)
    for ours, theirs in zip(found, convert(*given, floats)):
        assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_89"])
def test_a_matmul_in_fp8(target):
    signature = sw.MatmulSignature((40, 96), (96, 32), dtype=FP8, other_layout=(1, 0))
    kernel = assert_matches_float64(
        signature, target=target, device="cuda-sim" if "cuda" in target else None
    )
    assert target == "cpu" or kernel.dispatches[-1].schedule.startswith("mma.sync")


class Block(nn.Module):
    """Convolutions, a pool, a residual sum and a concatenation, in the ops that PT2E writes."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.ops = dtype, torch.ops.quantized_decomposed
        self.filters = [codes(16, 3, 3, 3), codes(16, 16, 3, 3), codes(16, 1, 3, 3)]
        self.scales, self.zeros = torch.rand(16) / 999 + 1e-3, torch.zeros(16, dtype=torch.int64)

    def rounded(self, x, scale, zero):
        limits = torch.iinfo(self.dtype)
        settings = scale, zero + limits.min, limits.min, limits.max, self.dtype
        return self.ops.dequantize_per_tensor(self.ops.quantize_per_tensor(x, *settings), *settings)

    def convolved(self, x, number):
        w = self.ops.dequantize_per_channel(
            self.filters[number], self.scales, self.zeros, 0, -128, 127, I8
        )
        return functional.conv2d(x, w, self.scales * 9, padding=1, groups=x.shape[1] // w.shape[1])

    def forward(self, x):
        x = self.rounded(self.convolved(self.rounded(x, 0.0313, 121), 0).relu(), 0.0171, 0)
        x = self.rounded(functional.max_pool2d(x, 2), 0.0171, 0)
        y = self.rounded((self.rounded(self.convolved(x, 1), 0.0533, 130) + x).relu(), 0.0293, 0)
        return self.rounded(torch.cat([self.convolved(y, 2), x], 1), 0.0319, 100)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", U8),
        ("cpu", I8),
        ("cuda-sim", I8),
        pytest.param("vulkan", U8, marks=pytest.mark.vulkan),
    ],
)
def test_tensors_stay_bytes_between_layers(device, dtype):
    model, x = Block(dtype), torch.randn(2, 3, 12, 12)
    kernel = sw.compile(model, (x,), device=device)
    assert ((kernel(x) - model(x)).abs() > 1e-4).float().mean() < 0.01
    assert sum(each.is_integer for each in kernel.dispatches) == 3
    assert all(
        each.operands[-1].dtype.bits == 8
        for each in kernel.dispatches[:-1]
        if "pack" not in each.name
    )


def test_torch_compile_takes_pt2e_s_ops():
    torch.compiler.reset()
    model, x = Block(U8), torch.randn(2, 3, 12, 12)
    with torch.no_grad():
        found = torch.compile(model, backend="stridewise", options={"strict": True})(x)
    assert ((found - model(x)).abs() > 1e-4).float().mean() < 0.01


@pytest.mark.parametrize("kind", ["plain", "grouped", "transposed", "matmul"])
def test_any_zero_points(kind):
    w = codes(
        *{
            "plain": (6, 4, 3, 2),
            "grouped": (6, 2, 3, 2),
            "transposed": (4, 6, 3, 2),
            "matmul": (9, 6),
        }[kind],
        dtype=U8,
    )
    across = {"transposed": (6, 1, 1), "matmul": (6,)}.get(kind, (6, 1, 1, 1))
    zeros, scales = codes(*across, dtype=U8), torch.rand(across)

    def product(x, weights):
        if kind == "matmul":
            return x @ weights
        convolve = functional.conv_transpose2d if kind == "transposed" else functional.conv2d
        return convolve(x, weights, stride=2, padding=(1, 0), groups=2 if kind == "grouped" else 1)

    def both(x, zero):
        weights = dequantize(w, scales, zeros, F32)
        return [product(dequantize(x, 0.5, each, F32), weights) for each in (77, zero)]

    given = codes(2, 4, 7, 9, dtype=U8), torch.tensor(200, dtype=U8)
    kernel = sw.compile(
        both, given, dynamic_shapes=({0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO}, None)
    )
    assert any(each.is_integer for each in kernel.dispatches)
    for x in given[0], codes(3, 4, 10, 9, dtype=U8):
        assert_close(kernel(x, given[1]), both(x, given[1]), rtol=1e-5, atol=0.1)


@pytest.mark.parametrize("most", [64, 65])
def test_narrow_weights_never_saturate(most):
    w, x = torch.full((64, 32), -most, dtype=I8), torch.full((8, 64), 255, dtype=U8)
    w[:, 0] = most
    assert sw.compile(lambda x: x.int() @ w.int(), (x,))(x).equal(x.int() @ w.int())


def test_a_sum_that_would_wrap_stays_in_floats():
    w, x = torch.full((70_000, 2), 127, dtype=I8), torch.full((3, 70_000), 255, dtype=U8)
    w[0] = -128
    found = sw.compile(lambda x: x.float() @ w.float(), (x,))(x)
    assert_close(found.double(), x.double() @ w.double(), rtol=1e-5, atol=0)


def test_rounding_takes_ties_to_even():
    x = torch.cat([torch.arange(-300, 300, 0.5), torch.tensor([-1e30, 1e30, torch.inf])])

    def rounded(x):
        return [quantize(x / 2, zero, dtype) for zero, dtype in ((3, U8), (-128, I8), (-7, I8))]

    assert_close(sw.compile(rounded, (x,))(x), rounded(x))


WEIGHTS = {
    "uint4": lambda: (
        nibbles,
        codes(40, 3, 16, dtype=U8),
        torch.rand(40, 3, 1),
        codes(40, 3, 1) % 16,
    ),
    "uint8": lambda: (torch.clone, codes(40, 1, 100), torch.rand(40, 1, 1), 0),
    "float8_e4m3fn": lambda: (torch.clone, torch.randn(40, 1, 96).to(FP8), 0.37, 0),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("element", WEIGHTS)
def test_weights_stay_packed(device, element):
    unpacked, stored, scale, zero = WEIGHTS[element]()
    bias, k = torch.randn(40), unpacked(stored)[0].numel()

    def layer(x):
        return functional.linear(
            x, dequantize(unpacked(stored), scale, zero, F32).flatten(1), bias
        ).relu()

    shapes = ({0: torch.export.Dim.AUTO},)
    kernel = sw.compile(layer, (torch.randn(3, k),), device=device, dynamic_shapes=shapes)
    assert element in kernel.dispatches[-1].name
    for rows in (1, 2, 11, 200) if device == "cpu" else (1, 11):
        x = torch.randn(rows, k)
        assert (kernel(x) - layer(x)).norm() < 1e-5 * layer(x).norm()


def test_onnx_s_dynamic_and_blocked_forms(tmp_path):
    text = """(float[n,64] x) => (float[n,24] dynamic, float[n,24] nbits, float[n,24] blocked) {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        wide = Cast<to=1>(sums)
        dynamic = Mul(wide, scale)
        nbits = com.microsoft.MatMulNBits<K=64,N=24,bits=4,block_size=32>(x, packed, scales, zeros)
        real = DequantizeLinear<axis=0, block_size=32>(small, by_block)
        blocked = MatMul(x, real)
    }"""
    weights = {
        "w": codes(64, 24) // 2,
        "packed": codes(24, 2, 16, dtype=U8),
        "scales": torch.rand(48),
    }
    weights |= {"zeros": codes(24, dtype=U8), "by_block": torch.rand(2, 24)}
    path = saved(
        tmp_path, text, 21, small=np.asarray(codes(64, 24) // 16).astype(ml_dtypes.int4), **weights
    )
    kernel = sw.compile(path, (torch.randn(5, 64),))
    assert sum("uint4" in each.name for each in kernel.dispatches) == 2
    for rows in 1, 9:
        assert_agrees(kernel, path, torch.randn(rows, 64), tolerance=1e-3)


def test_torch_s_kernels_for_torchao():
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (64, 64)).int(), 1)
    w, settings = codes(64, 32), torch.rand(2, 64, 2)

    def layers(x, q):
        return torch._weight_int4pack_mm_for_cpu(x, packed, 32, settings), torch._int_mm(q, w)

    given = torch.randn(3, 64), codes(20, 64)
    kernel = sw.compile(layers, given)
    assert_close(kernel(*given), layers(*given), rtol=1e-4, atol=1e-3)
    assert any("uint4" in each.name for each in kernel.dispatches)


@pytest.mark.filterwarnings("ignore")
def test_old_eager_quantization_says_what_to_use():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))
    with pytest.raises(sw.UnsupportedError, match="torchao"):
        sw.compile(model, (torch.ones(1, 8),))


def test_the_commands(tmp_path):
    (tmp_path / "w.txt").write_text(
        "convint8 -n 1 -c 8 -H 6 -W 6 -k 8\n--dt=u8:s8:u8 mb1ic8ih6oc8kh3\n"
    )
    done = invoke("run", tmp_path / "w.txt", "--seconds", "0.01")
    assert done.exit_code == 0 and "2 ok" in done.stdout and "u8i8" in done.stdout


def test_a_quantized_model_is_profiled_saved_and_tuned(tmp_path, own_cache):
    w = codes(64, 32) // 2

    def layer(x):
        y = dequantize(quantize(x / 0.03, 128, U8), 0.03, 128, F32) @ dequantize(w, 0.01, 0, F32)
        return dequantize(quantize(y / 0.07, 128, U8), 0.07, 128, F32)

    x = torch.randn(50, 64)
    sw.tune(layer, (x,), budget=1)
    kernel = sw.compile(layer, (x,))
    assert any(each.tuned for each in kernel.dispatches)
    assert sw.profile(kernel).cases[0].status == "ok"
    kernel.save(tmp_path / "m.swb")
    assert sw.load(tmp_path / "m.swb")(x).equal(kernel(x))
