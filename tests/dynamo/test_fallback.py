import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional

import stridewise as sw
from stridewise.dynamo import segments
from stridewise.dynamo.recording import recorded_calls
from stridewise.errors import FallbackWarning
from stridewise.runtime_bench.runtime.parts import listening


@torch.library.custom_op("stridewise_tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


reverse.register_fake(torch.empty_like)


def run(model, *args, **settings):
    """The result, the number of kernel calls, and what was reported."""
    with warnings.catch_warnings(record=True) as caught, recorded_calls() as calls:
        warnings.simplefilter("always")
        result = torch.compile(model, backend="stridewise", **settings)(*args)
    return result, len(calls), [str(w.message) for w in caught if w.category is FallbackWarning]


def refuse(monkeypatch, *ops):
    """Make the compiler fail on any program that holds all of these."""
    compile_program = segments.compile_program

    def picky(program, *settings):
        if all(op in program.mlir for op in ops):
            raise sw.CompileError("refused for the test")
        return compile_program(program, *settings)

    monkeypatch.setattr(segments, "compile_program", picky)


def test_a_custom_op_runs_between_segments_and_is_reported_once():
    def model(x):
        return reverse(x * 2) + x

    x = torch.randn(4)
    result, calls, (report,) = run(model, x)
    torch.testing.assert_close(result, model(x))
    assert calls == 2
    assert "reverse" in report and "custom op" in report and "test_fallback.py:" in report
    assert run(model, torch.randn(5))[1:] == (2, [])


def test_strict_makes_it_an_error():
    with pytest.raises(sw.UnsupportedError, match=r"reverse.*strict.*custom op"):
        run(lambda x: reverse(x), torch.randn(4), options={"strict": True})


def test_fallback_random_draws_what_eager_draws():
    def model(x):
        return functional.dropout(x * 2, 0.5) + torch.rand(32)

    x = torch.randn(32, requires_grad=True)
    torch.manual_seed(1)
    result, _, reports = run(model, x, options={"fallback_random": True})
    torch.manual_seed(1)
    expected = model(x)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, expected)))
    assert len(reports) == 2 and all("random" in report for report in reports)


def test_every_convolution_that_falls_back_is_reported():
    def model(x, weights):
        return [functional.conv1d(x, weight) for weight in weights]

    x, weights = torch.randn(1, 2, 5), [torch.randn(2, 2, 1), torch.randn(2, 2, 3)]
    result, calls, reports = run(model, x.to("meta"), [w.to("meta") for w in weights])
    assert [y.shape for y in result] == [y.shape for y in model(x, weights)]
    assert calls == 0
    assert len(reports) == 2 and all("conv" in report and "meta" in report for report in reports)


def test_an_unsupported_dtype():
    def model(x):
        return torch.fft.rfft(x).real + 1

    x = torch.randn(8)
    result, calls, reports = run(model, x)
    torch.testing.assert_close(result, model(x))
    assert calls == 1 and "complex64" in reports[0]


def test_sizes_that_depend_on_the_data():
    def model(x):
        return x[x > 0].sum() * 2

    for x in torch.randn(2, 8):
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            torch.testing.assert_close(run(model, x, fullgraph=True)[0], model(x))


def test_the_op_that_iree_cannot_compile_is_found():
    def model(x):
        return torch.special.bessel_j0(x * 2) + x

    x = torch.randn(4)
    result, calls, (report,) = run(model, x)
    torch.testing.assert_close(result, model(x))
    assert calls == 2 and "bessel_j0" in report


def test_ops_that_fail_only_together_are_compiled_apart(monkeypatch):
    refuse(monkeypatch, "aten.sin", "aten.cos")
    x = torch.randn(4)
    result, calls, reports = run(lambda x: x.sin().cos(), x)
    torch.testing.assert_close(result, x.sin().cos())
    assert (calls, reports) == (2, [])


def test_a_view_that_cannot_be_compiled_is_no_fallback(monkeypatch):
    refuse(monkeypatch, "aten.diagonal")
    x = torch.randn(4, 4)
    result, calls, reports = run(lambda x: x.diagonal().sin(), x)
    torch.testing.assert_close(result, x.diagonal().sin())
    assert (calls, reports) == (1, [])


def test_a_constant_number_is_no_argument_of_a_kernel():
    x = torch.randn(4).half()
    fast = torch.compile(lambda x: x * torch.tensor(2.5), backend="stridewise")
    seen = []
    with listening(lambda part, args: seen.append(args) or nullcontext()):
        assert torch.equal(fast(x), x * torch.tensor(2.5))
    assert [len(args) for args in seen] == [1]


@pytest.mark.parametrize(
    "stage",
    [
        "dynamo.captured.Captured",
        "dynamo.specializing.assemble",
        "dynamo.segments.export_nodes",
        "runtime_bench.runtime.kernel.Kernel.run",
    ],
)
def test_a_failure_at_any_stage_falls_back_unless_strict(monkeypatch, stage):
    def broken(*_):
        raise KeyError("a bug")

    monkeypatch.setattr(f"stridewise.{stage}", broken)
    monkeypatch.setattr("stridewise.dynamo.fallback._reported", set())
    x = torch.randn(4, requires_grad=True)
    result, _, reports = run(lambda x: x * 3, x)
    assert torch.equal(result, x * 3) and "a bug" in reports[0]
    with warnings.catch_warnings(action="ignore"):
        assert torch.autograd.grad(result.sum(), x)[0].tolist() == [3] * 4
    with pytest.raises(Exception, match=r"strict is set.*a bug"):
        run(lambda x: x * 4, x, options={"strict": True})
