"""Inputs on which IREE's own lowering, or a shortcut of ours, once differed from torch."""

import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import pytest
import torch
from support.checks import DEVICES, Function, compile_with, invoke
from support.strategies import draw_cpu_schedule
from torch import nn, tensor
from torch.nn import functional

import stridewise as sw
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.measure.expectation import computed_expectation, thorough_verdict
from stridewise.runtime_bench.measure.verification import verify

NAN = math.nan
each_device = pytest.mark.parametrize("device", DEVICES)


def compiled(function, device="cpu", **options):
    torch.compiler.reset()
    return torch.compile(
        function, backend="stridewise", options={"device": device, "strict": True, **options}
    )


def on_cases(cases, device):
    """Each case is a function and its arguments. They compile as one graph."""
    functions, arguments = [case[0] for case in cases], [case[1:] for case in cases]
    return compiled(lambda given: [f(*own) for f, own in zip(functions, given)], device)(arguments)


@each_device
def test_sums_are_held_in_f32_and_in_blocks(device):
    side, batch = (3072, 64) if device == "cpu" else (300, 1)
    cases = [
        (partial(functional.adaptive_avg_pool2d, output_size=1), torch.ones(1, 8, 112, 112).half()),
        (
            partial(functional.layer_norm, normalized_shape=[768]),
            (torch.randn(16, 768) * 10).half(),
        ),
        (partial(functional.group_norm, num_groups=2), (torch.randn(1, 16, 128, 128) + 1).half()),
        (partial(torch.cumsum, dim=0), torch.rand(9216).bfloat16()),
        (
            partial(functional.avg_pool3d, kernel_size=(2, 50, 50)),
            torch.ones(1, 1, 2, 50, 50).half(),
        ),
        (functional.instance_norm, torch.rand(1, 1, side, side)),
        (
            lambda x: functional.batch_norm(x, None, None, training=True),
            torch.rand(batch, 4, 224, 224),
        ),
    ]
    for (function, x), result in zip(cases, on_cases(cases, device)):
        bound = {torch.float16: 3e-4, torch.bfloat16: 2.5e-3, torch.float32: 2e-7}[x.dtype]
        assert verify([result], [function(x.double())]).error < bound, function


def write_at(y, index):
    y = y.clone()
    y[index] = 9
    return y


@each_device
def test_edge_values_are_eagers(device):
    odd, large = tensor([3, NAN, 1, 2]), tensor([2**53 + 1, -(2**60) - 1])
    cases = [
        (write_at, torch.zeros(4), tensor([0, -1])),
        (lambda x: (x.clamp(-1, 1), functional.relu6(x), x.maximum(x.flip(0)), x.argmax()), odd),
        (lambda x: (*x.sort(), *x.topk(2), x.amax(), x.half().min()), odd),
        (torch.pow, tensor([-3.0, -2, 0]), tensor([2.0, 3, 0])),
        (torch.atan2, tensor([0.0, 0, 1]), tensor([0.0, -0.0, 0])),
        (
            lambda x: (x.sin(), x.cos(), x.asinh(), x.log2().floor()),
            tensor([123456.0, -1000, 1e30, 8]),
        ),
        (
            lambda x: (x.sum(), x.abs(), x > 100, x // 7, x.float()),
            torch.full((16,), 200, dtype=torch.uint8),
        ),
        (lambda x, y: (-x, y // 3, y % -5), tensor(1700000001), large),
        (lambda x: (torch.arange(7) // 3 + x, torch.arange(7) % 4 + x), tensor(1)),
        (lambda *terms: sum(terms), *torch.randn(40, 5).unbind()),
    ]
    for (function, *args), result in zip(cases, on_cases(cases, device)):
        torch.testing.assert_close(result, function(*args), equal_nan=True)


@each_device
def test_a_negative_index_has_its_gradient(device):
    x = torch.zeros(4, requires_grad=True)
    compiled(lambda x, index: x[index].sum(), device)(x, tensor([0, -1])).backward()
    assert x.grad.tolist() == [1, 0, 0, 1]


@each_device
def test_a_bad_index_or_divisor_raises_and_the_next_call_works(device):
    def program(table, rows, labels, divisor):
        return functional.cross_entropy(functional.embedding(rows, table), labels), rows % divisor

    good = [torch.randn(10, 10), tensor([1, 9]), tensor([-100, 9]), tensor([3, -2])]
    kernel = sw.compile(Function(program), good, device=device)
    for place, number, error, words in [
        (1, 10, IndexError, r"aten.embedding at .*semantics.py:\d+: axis 0 has size 10"),
        (1, 10**9, IndexError, "embedding"),
        (1, -1, IndexError, "embedding"),
        (2, 10, sw.OutOfRangeError, "gather"),
        (3, 0, ZeroDivisionError, "remainder"),
    ]:
        with pytest.raises(error, match=words):
            kernel(*good[:place], tensor([1, number]), *good[place + 1 :])
    torch.testing.assert_close(kernel(*good), program(*good))


def test_checks_survive_a_bundle_and_the_printed_ir(tmp_path):
    program, bad = sw.export(nn.Embedding(10, 4), (tensor([1]),)), tensor([10])
    (tmp_path / "late.mlir").write_text(invoke("opt", "-", input=program.mlir).stdout)
    assert (
        invoke("compile", tmp_path / "late.mlir", "--output", tmp_path / "out.swb").exit_code == 0
    )
    with pytest.raises(IndexError):
        sw.load(tmp_path / "out.swb")(bad)


@pytest.mark.parametrize("direction", ["forward", "input_grad", "weight_grad"])
@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_is_not_finite_only_where_plain_sums_are_not(direction, stride):
    signature = sw.ConvSignature(
        (2, 16, 9 * stride, 12 * stride),
        (32, 16, 3, 3),
        stride=stride,
        padding=1,
        direction=direction,
    )
    target = resolve_target("cpu")

    def winograd(problem):
        return draw_cpu_schedule(Random(1), problem, target, winograd=4)

    kernel, args = compile_with(signature, target, winograd), signature.sample_args()
    spoiled = next(arg for arg in args if arg.shape[-1] >= 12)
    spoiled[0, 3, 0, 5], spoiled[1, 2, 4, 11], spoiled[1, 5, 6, 2] = NAN, math.inf, -math.inf
    (right,) = signature.reference(*args)
    assert 0 < right.isfinite().sum() < right.numel()
    assert verify([kernel(*args)], [right]).fault is None


@pytest.mark.parametrize("mode", ["constant", "replicate"])
def test_a_later_value_changes_no_earlier_output_of_a_causal_layer(mode):
    layer, x = nn.Conv1d(64, 64, 3), torch.randn(1, 64, 256)
    causal = compiled(lambda x: layer(functional.pad(x, (2, 0), mode)))
    with torch.no_grad():
        before, x[0, 5, 130], x[0, 5, 202] = causal(x), NAN, 1e30
        after = causal(x)
    assert after.isnan().any(1).nonzero()[:, 1].tolist() == [130, 131, 132]
    assert torch.equal(after[..., 133:202], before[..., 133:202])


def test_a_backward_pass_first_run_under_autocast_keeps_f32():
    layer, x = nn.Linear(32, 32), torch.randn(8, 32)
    model = compiled(layer)
    loss = model(x).square().sum()
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    ours, theirs = (torch.autograd.grad(f(x).square().sum(), layer.weight) for f in (model, layer))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore::stridewise.errors.FallbackWarning")
def test_an_op_on_storage_counts_from_where_each_argument_starts():
    def strided(x):
        return x.as_strided((4, 4), (4, 1), 0) * 2

    base, function = torch.arange(32.0), compiled(strided)
    for part in base[:16], base[16:]:
        assert torch.equal(function(part), strided(part))


def test_first_calls_from_several_threads():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(3, 8)
    with ThreadPoolExecutor(4) as threads:
        for result in threads.map(compiled(model), [x] * 4):
            torch.testing.assert_close(result, model(x))


def test_an_unknown_op_runs_in_torch_or_is_refused():
    x = torch.randn(3, 3)
    with pytest.warns(UserWarning, match="_linalg_det.* no lowering"):
        result = compiled(lambda x: torch.linalg.det(x * 2), strict=False)(x)
    torch.testing.assert_close(result, torch.linalg.det(x * 2))
    with pytest.raises(sw.UnsupportedError, match=r"_linalg_det at .*checks\.py"):
        sw.compile(Function(lambda x: torch.linalg.det(x)), (x,))


def test_verification_tries_inputs_with_an_offset():
    """Its squares overflow f16, which shows only on large values."""

    def careless(x):
        return [(x * x * 64).mean(-1) / 64]

    x = torch.randn(4, 8).half() / 4
    kernel = sw.compile(Function(careless), (x,))
    exact = sw.export(Function(lambda x: [(x.float() ** 2).mean(-1).half()]), (x,)).model
    expected = computed_expectation(kernel, exact, [x * 8])
    assert expected.check(kernel).fault is None
    assert "a mean and a spread of 10" in thorough_verdict(kernel, expected).fault


def test_a_seeded_slice_of_torchs_own_samples(tmp_path):
    """In a process of its own, since importing them freezes torch's switches."""
    script = Path(__file__).parents[2] / "scripts/conformance.py"
    options = ["--slice", "6", "--samples", "1", "--jobs", "1", "--output", tmp_path / "out"]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert re.search(r"^6 checked in [1-9]\d+ calls, 0 faulty$", done.stdout, re.M), done.stdout


@each_device
def test_arithmetic_on_sizes_has_64_bits(device):
    def function(x, whole):
        n = x.shape[0]
        return x.sum(0) / (n * n), whole + n * n, whole + n * n // 7 % 1000, x[:1] * (1 / n)

    whole, shapes = torch.arange(2), ({0: torch.export.Dim.AUTO}, None)
    kernel = sw.compile(function, (torch.ones(9, 1), whole), device=device, dynamic_shapes=shapes)
    x = torch.ones(50_000, 1)
    torch.testing.assert_close(kernel(x, whole), function(x, whole), rtol=1e-6, atol=0)


def test_a_float_that_follows_from_a_size_is_as_precise_as_its_reader():
    def function(x):
        return x * (1 / x.shape[0])

    x = torch.ones(7, dtype=torch.float64)
    kernel = sw.compile(function, (x[:4],), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert torch.equal(kernel(x), function(x))


def test_a_gpu_refuses_sizes_at_which_its_indices_would_wrap():
    def function(x):
        return x[x.shape[0] * x.shape[0] % 7] + 1

    shapes, x = ({0: torch.export.Dim.AUTO},), torch.arange(50_000.0)
    on_cpu, on_gpu = (
        sw.compile(function, (x[:9],), device=device, dynamic_shapes=shapes)
        for device in ("cpu", "cuda-sim")
    )
    assert (on_cpu(x), on_gpu(x[:100])) == (function(x), function(x[:100]))
    with pytest.raises(sw.InvalidValueError, match="overflow"):
        on_gpu(x)


def test_remainders_in_float64_are_exact():
    def function(a, b):
        return torch.div(a, b, rounding_mode="floor"), a.fmod(b), a % b

    a = tensor([7, -7, 1e200, 5.5, -0.0, math.inf, 3, 1], dtype=torch.float64)
    b = tensor([2, 2, 3, -0.1, 1, 2, 0, math.inf], dtype=torch.float64)
    found = sw.compile(function, (a, b))(a, b)
    torch.testing.assert_close(found, function(a, b), rtol=0, atol=0, equal_nan=True)


def test_assignment_under_a_mask_compiles():
    def function(x, row):
        y = x * 2
        y[y < 0] = 0
        y[x[:, 0] > 0] = row
        return y

    args = torch.randn(5, 3), torch.randn(3)
    for fast in compiled(function), sw.compile(function, args):
        assert torch.equal(fast(*args), function(*args))


@pytest.mark.parametrize("step", [lambda y: y / 64 == 9, torch.floor, torch.Tensor.int, None])
def test_a_step_function_rules_out_winograd(step):
    def function(mask):
        return (step or torch.relu)(functional.conv2d(mask, ones, padding=1))

    ones, mask = torch.ones(64, 64, 3, 3), (torch.rand(1, 1, 28, 28) > 0.1).expand(1, 64, 28, 28)
    kernel = sw.compile(function, (mask := mask.float(),))
    assert any("winograd" in (each.schedule or "") for each in kernel.dispatches) == (not step)
    torch.testing.assert_close(kernel(mask), function(mask), rtol=0 if step else 1e-5, atol=0)
