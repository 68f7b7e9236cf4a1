import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stridewise import ConvSignature

SMALL = "ic4oc6ih8kh3"


def logged(
    primitive="convolution",
    kind="forward_training",
    tags=("abcd", "abcd", "abcd"),
    dtype="f32",
    descriptor="mb1_ic4oc6_ih8oh6kh3sh1dh0ph0_iw8ow6kw3sw1dw0pw0",
):
    tensors = " ".join(f"{n}:{dtype}::blocked:{t}::f0" for n, t in zip(("src", "wei", "dst"), tags))
    return (
        f"onednn_verbose,v1,primitive,exec,cpu,{primitive},ref,{kind},{tensors} bia:undef::undef:::"
        f",,alg:direct,{descriptor},0.5"
    )


def test_a_full_descriptor(read):
    (case,) = read('g2mb4_ic8oc6_ih9kh3sh2ph1dh1_iw7kw1_n"My net: a*3"  # note').cases
    assert (case.label, case.count) == ("My net: a", 3)
    assert case.signature == ConvSignature(
        (4, 8, 9, 7),
        (6, 4, 3, 1),
        stride=(2, 1),
        padding=(1, 0),
        dilation=(2, 1),
        groups=2,
        bias=True,
    )


@pytest.mark.parametrize(
    ("axes", "sizes"),
    [("iw8kw3", (8,)), ("ih8kh3", (8, 8)), ("id8kd3", (8, 8, 8)), ("IH8KH3IW5KW1", (8, 5))],
)
def test_missing_axes_repeat_the_given_one(only, axes, sizes):
    assert only(f"ic4oc6{axes}").input_shape == (2, 4, *sizes)


@pytest.mark.parametrize(
    ("axis", "padding"),
    [
        ("iw8ow8kw3", 1),
        ("iw8ow4kw3sw2pw1", 1),
        ("iw8ow4kw3sw2", (0, 1)),
        ("iw8ow8kw4", (1, 2)),
        ("iw8ow7kw3pw1", (1, 0)),
        ("iw8ow4kw1sw2", 0),
    ],
)
def test_the_output_size_implies_the_padding(only, axis, padding):
    assert only(f"ic1oc1{axis}").padding == (padding,)


@settings(max_examples=300)
@given(st.sampled_from(["conv", "deconv"]), st.tuples(*[st.integers(1, 6)] * 4), st.integers(0, 3))
def test_a_case_has_the_stated_output_size(read, driver, sizes, pad):
    size, out, window, stride = sizes
    workload = read(f"--{driver} ic1oc1iw{size}ow{out}kw{window}sw{stride}pw{pad}")
    found = [(c.signature.output_shape[2], c.signature.sides[0][0]) for c in workload.cases]
    assert found == ([] if workload.skipped else [(out, pad)])


def test_options_hold_until_reset(read):
    batch = f"--dir=FWD_B,BWD_D --dt=bf16\n--mb=7 --stag=axb --wtag=hwio\n{SMALL}\n--reset {SMALL}"
    shapes = ((7, 4, 8, 8), (6, 4, 3, 3))
    common = {"dtype": "bf16", "input_layout": "NHWC", "weight_layout": "HWIO"}
    assert [case.signature for case in read(batch).cases] == [
        ConvSignature(*shapes, bias=True, **common),
        ConvSignature(*shapes, direction="input_grad", **common),
        ConvSignature((2, 4, 8, 8), shapes[1], bias=True),
    ]


def test_whole_commands_do_not_share_options(read):
    cases = read(f"./benchdnn --deconv {SMALL}\n./benchdnn {SMALL}").cases
    assert [case.signature.transposed for case in cases] == [True, False]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ic4ih8kh3", "has no oc"),
        ("ic4oc6ih8", "kh"),
        ("ic4oc6", "no spatial size"),
        (f"{SMALL}zz1", "from 'zz1' on"),
        (f"g4{SMALL}", "groups (4) must divide out_channels (6)"),
        (f"g0{SMALL}", "g must be at least 1"),
        (f"{SMALL}id4kd1", "depth alone"),
        (f"--dir=UP {SMALL}", "--dir must be"),
        ("--batch=shapes", "no such file"),
        (logged()[:-20], "cut off"),
        (logged(tags=("abc", "abcd", "abcd")), "the tag 'abc'"),
    ],
)
def test_errors(read, line, cause):
    (error,) = read(line).errors
    assert cause in error


@pytest.mark.parametrize(
    "line",
    [
        f"--cfg=u8s8u8 --dir=BWD_D {SMALL}",
        "--pool ic4ih8kh2",
        "ic1oc1iw8ow2kw1",
        logged(dtype="f64"),
        logged("sum"),
    ],
)
def test_skipped(read, line):
    assert read(line).lines == {"skipped": 1}


def test_a_log_gives_direction_type_and_layouts(only):
    line = logged(kind="backward_weights", tags=("acdb", "cdba", "abcd"), dtype="bf16")
    assert only(f"12:00:00 {line}") == ConvSignature(
        (1, 4, 8, 8),
        (6, 4, 3, 3),
        dtype="bf16",
        input_layout="NHWC",
        weight_layout="HWIO",
        direction="weight_grad",
    )


def test_older_logs_and_timestamps(only):
    old = logged().replace("onednn_verbose,v1,primitive", "dnnl_verbose,1700000000.25")
    assert only(old.replace(":f32", "_f32")) == only(logged())


def test_creating_a_primitive_is_not_running_it(read):
    assert read(logged().replace("exec", "create:cache_miss")).lines == {"other": 1}


def test_deconvolution_has_torchs_weights_and_output_padding(only):
    line = logged(
        "deconvolution", tags=("abcd", "bacd", "abcd"), descriptor="ic4oc6ih5oh10kh3sh2ph1"
    )
    assert only(line) == ConvSignature(
        (2, 4, 5, 5), (4, 6, 3, 3), stride=2, padding=1, output_padding=1, transposed=True
    )


@pytest.mark.parametrize(
    ("descriptor", "tag", "layout", "exact"),
    [
        ("g2ic4oc6ih8kh3", "abdec", "NHWC", True),
        ("g2ic4oc6ih8kh3", "decab", "HWCN", True),
        ("g4ic4oc4ih8kh3", "debca", "HWCN", True),
        ("g2ic4oc6ih8kh3", "adecb", "HWCN", False),
        (SMALL, "ABcd8a8b", "NCHW", False),
    ],
)
def test_weight_tags(read, descriptor, tag, layout, exact):
    workload = read(logged(tags=("abcd", tag, "abcd"), descriptor=descriptor))
    assert workload.cases[0].signature.weight_layout == layout
    assert (not workload.warnings) == exact
