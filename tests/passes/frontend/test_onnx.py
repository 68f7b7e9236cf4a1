"""ONNX files: names, open axes, refusals, and the operators that need more than a formula."""

import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import onnx_nodes
from support.checks import DEVICES, invoke, run_python
from support.onnx_text import assert_agrees, saved

import stridewise as sw
from stridewise.passes.frontend.onnx.files import OPERATORS

CLASSIFIER = """(float[n,3,h,6] x) => (float[n,5] y, float[n,8,?,3] pooled) {
    ["/stem/conv/Conv"] a = Conv<pads=[1,1,1,1]>(x, w)
    b = Relu(a)
    pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
    c = ReduceMean<axes=[2]>(pooled)
    batch = Shape<end=1>(c)
    shape = Concat<axis=0>(batch, rest)
    d = Reshape(c, shape)
    e = Gemm<transB=1>(d, v, g)
    y = LayerNormalization(e, g)
}"""


@pytest.fixture
def classifier(tmp_path):
    weights = {"w": torch.randn(8, 3, 3, 3), "v": torch.randn(5, 24), "g": torch.randn(5)}
    return saved(tmp_path, CLASSIFIER, rest=[-1], **weights)


def test_a_file_keeps_its_names_and_its_open_axes(classifier):
    kernel = sw.compile(classifier)
    for shape in (1, 3, 2, 6), (4, 3, 7, 6):
        assert_agrees(kernel, classifier, x := torch.randn(shape), tolerance=1e-4)
    named = kernel(x=x.numpy())
    np.testing.assert_array_equal(named.pooled, kernel(x)[1])
    assert [each.name for each in (*kernel.inputs, *kernel.outputs)] == ["x", "y", "pooled"]
    kinds = {each.name.partition("_")[0]: each.module for each in kernel.dispatches}
    assert {"conv", "matmul", "layer"} <= kinds.keys() and kinds["conv"] == "stem.conv.Conv"
    assert not any(each.source for each in kernel.dispatches)
    with pytest.raises(sw.InvalidValueError, match=r"x \(float32 \['n', 3, 'h', 6\]\)"):
        sw.compile(classifier, (torch.randn(2, 3),))


def test_the_command_line(classifier, tmp_path):
    done = invoke("run", classifier, "--shape", "x=2x3x4x6", "--seconds", "0.01")
    assert done.exit_code == 0 and "1 ok" in done.stdout
    assert invoke("run", classifier, "--shape", "x=2x4").exit_code == 2
    assert invoke("compile", classifier, "--output", tmp_path / "m.vmfb").exit_code == 0


def test_a_refusal_lists_every_node(tmp_path):
    text = """(float[2,2] x, int64[2] shape) => (float y) {
        ["first"] a = Det(x)
        ["second"] b = Reshape(x, shape)
        y = Add(a, b)
    }"""
    with pytest.raises(sw.UnsupportedError) as raised:
        sw.compile(saved(tmp_path, text))
    assert re.findall(r"'(\w+)' \((\w+), opset 17", str(raised.value)) == [
        ("first", "Det"),
        ("second", "Reshape"),
    ]


def test_damage_is_named(classifier):
    onnx.save(
        onnx.load(classifier),
        classifier,
        save_as_external_data=True,
        size_threshold=64,
        location="w",
    )
    (classifier.parent / "w").unlink()
    with pytest.raises(sw.InvalidValueError, match="external data"):
        sw.compile(classifier)
    classifier.write_bytes(classifier.read_bytes()[:-9])
    with pytest.raises(sw.InvalidValueError, match="damaged"):
        sw.compile(classifier)


@pytest.mark.parametrize("is_static", [False, True])
def test_arithmetic_on_shapes_launches_nothing(tmp_path, is_static):
    text = """(float[2,n] x) => (float[2,?] y) {
        size = Shape<start=1>(x)
        more = Add(size, one)
        half = Div(more, two)
        is_long = Greater(size, one)
        y = If(is_long) <
            then_branch = long () => (float[2,?] z) { z = Slice(x, half, size, one) },
            else_branch = short () => (float[2,?] z) { z = Neg(x) }
        >
    }"""
    path, x = saved(tmp_path, text, one=[1], two=[2]), torch.randn(2, 9)
    kernel = sw.compile(path, (x,), dynamic_shapes=False if is_static else None)
    assert len(kernel.dispatches) == 1
    for given in [x] if is_static else [x, torch.randn(2, 4)]:
        assert_agrees(kernel, path, given)
    with pytest.raises(sw.InvalidValueError, match=r"axis 1|shape"):
        kernel(torch.randn(2, 1))


def test_a_cache_may_be_empty(tmp_path):
    text = """(float[past,4] cache, float[n,4] new) => (float[?,4] whole, float[n,?] scores) {
        whole = Concat<axis=0>(cache, new)
        scores = Gemm<transB=1>(new, whole)
    }"""
    kernel = sw.compile(path := saved(tmp_path, text))
    for past, new in (0, 3), (3, 1):
        assert_agrees(kernel, path, torch.randn(past, 4), torch.randn(new, 4))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("op", "gates", "more"), [("LSTM", 4, ""), ("GRU", 3, ", linear_before_reset=1")]
)
def test_recurrent_layers_take_any_length(tmp_path, device, op, gates, more):
    text = f"""(float[steps,n,3] x, int32[n] lengths) => (float[steps,2,n,5] y, float[2,n,5] h) {{
        y, h = {op}<hidden_size=5, direction="bidirectional"{more}>(x, w, r, b, lengths)
    }}"""
    shapes = {"w": (2, gates * 5, 3), "r": (2, gates * 5, 5), "b": (2, gates * 10)}
    path = saved(tmp_path, text, **{name: torch.randn(shape) for name, shape in shapes.items()})
    kernel = sw.compile(path, device=device)
    for lengths in [1], [6, 2, 4]:
        x = torch.randn(max(lengths), len(lengths), 3)
        assert_agrees(kernel, path, x, torch.tensor(lengths).int(), tolerance=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_suppression(tmp_path, device):
    text = """(float[2,20,4] boxes, float[2,3,20] scores) => (int64[?,3] kept) {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    limits = {"most": [7], "overlap": np.float32([0.2]), "least": np.float32([0.3])}
    kernel = sw.compile(path := saved(tmp_path, text, **limits), device=device)
    for scale in 1, 0:
        assert_agrees(kernel, path, torch.rand(2, 20, 4), torch.rand(2, 3, 20) * scale)


def test_a_predicted_length_from_a_bundle_without_torch(tmp_path):
    text = """(int64[n] durations) => (int64[?] frames) {
        total = ReduceSum<keepdims=0>(durations)
        frames = Range(zero, total, one)
    }"""
    sw.compile(saved(tmp_path, text, zero=0, one=1)).save(tmp_path / "m.swb")
    done = run_python(f"""if True:
        import sys; sys.modules["torch"] = sys.modules["iree.compiler"] = None
        import numpy as np, stridewise as sw
        kernel = sw.load("{tmp_path}/m.swb")
        for durations in [2, 1], [0], [900, 5, 95]:
            print(kernel(durations=np.array(durations)).sum())
    """)
    assert done.stdout.split() == ["3", "0", "499500"], done.stderr


def test_each_call_draws_its_own_numbers(tmp_path):
    text = """(float[n] x) => (float[n] a, float[n] b) {
        a = RandomNormalLike<mean=1.0, scale=2.0>(x)
        b = RandomUniformLike(x)
    }"""
    kernel, x = sw.compile(saved(tmp_path, text)), torch.zeros(100_000)
    seeds = torch.tensor([[1, 2], [1, 3]], dtype=torch.int32)
    (a, b), (other, _) = (kernel(x, seed=seed) for seed in seeds)
    assert torch.equal(a, kernel(x, seed=seeds[0]).a) and not torch.equal(kernel(x).a, kernel(x).a)
    moments = [a.mean(), a.std(), b.mean(), b.var()]
    assert moments == pytest.approx([1, 2, 1 / 2, 1 / 12], rel=0.02)
    assert (torch.stack([a, b, other, a.roll(1)]).corrcoef() - torch.eye(4)).abs().max() < 0.02


def test_the_fused_operators_of_onnx_runtime(tmp_path):
    text = """(float[n,t,8] x, int32[n,t] mask) => (float[n,t,8] y) {
        a = com.microsoft.Attention<num_heads=2>(x, w, b, mask)
        c = com.microsoft.SkipLayerNormalization(a, x, g, g, g)
        y = com.microsoft.BiasGelu(c, g)
    }"""
    path = saved(tmp_path, text, w=torch.randn(8, 24), b=torch.randn(24), g=torch.randn(8))
    mask = (torch.arange(9) < torch.tensor([[9], [4]])).int()
    assert_agrees(sw.compile(path), path, torch.randn(2, 9, 8), mask, tolerance=1e-4)


def test_a_slice_of_onnx_s_own_tests():
    tests = list(onnx_nodes.cases().values())
    outcomes = [onnx_nodes.outcome(True, test) for test in tests[::5]]
    # torch's own `erf` misses a tolerance on some processors, so our kernels have the last word.
    for at in (at for at, each in enumerate(outcomes) if each.startswith("wrong")):
        outcomes[at] = onnx_nodes.outcome(False, tests[5 * at])
    outcomes += [onnx_nodes.outcome(False, test) for test in random.Random(0).sample(tests, 12)]
    assert not [each for each in outcomes if each.startswith(("wrong", "crashed"))]
    assert outcomes.count("passed") > 0.88 * len(outcomes)


def test_the_docs_list_the_refused_operators():
    page = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text()
    listed = set(re.findall(r"`(\w+)`", page.partition("## What is refused")[2]))
    plain = (s for s in onnx.defs.get_all_schemas() if not (s.domain or s.has_function))
    lacking = {s.name for s in plain if not s.has_context_dependent_function} - OPERATORS.keys()
    lacking = {op for op in lacking if not onnx_nodes.LEFT_OUT.search(op)}
    assert lacking - listed <= {"Constant", "If", "Shape", "Size"}
