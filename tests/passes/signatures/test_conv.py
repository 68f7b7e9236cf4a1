import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import stridewise as sw
from stridewise.passes.signatures.registry import signature_from_json
from stridewise.runtime_bench.check.convolutions import draw_signature

randoms = st.randoms(use_true_random=True)


def by_autograd(signature, args):
    """The definition, written apart from the module that signatures export."""
    tensors = {spec.name: arg.double() for spec, arg in zip(signature.arguments, args)}
    x = tensors.get("x", torch.zeros(signature.input_shape).double()).requires_grad_()
    w = tensors.get("w", torch.zeros(signature.weight_shape).double()).requires_grad_()
    sides = [side for pair in reversed(signature.sides) for side in pair]
    shared = {
        "stride": signature.stride,
        "dilation": signature.dilation,
        "groups": signature.groups,
    }
    if signature.transposed:
        convolve = getattr(F, f"conv_transpose{x.dim() - 2}d")
        y = convolve(x, w, tensors.get("b"), output_padding=signature.output_padding, **shared)
        y = F.pad(y, [-side for side in sides])
    else:
        y = getattr(F, f"conv{x.dim() - 2}d")(F.pad(x, sides), w, tensors.get("b"), **shared)
    if signature.direction == "forward":
        return y
    return torch.autograd.grad(y, x if signature.direction == "input_grad" else w, tensors["dy"])[0]


@given(randoms)
def test_reference_agrees_with_autograd(random):
    signature = draw_signature(random)
    args = signature.sample_args()
    torch.testing.assert_close(signature.reference(*args)[0], by_autograd(signature, args))


@given(randoms)
def test_json_round_trips(random):
    signature = draw_signature(random)
    assert signature_from_json(json.loads(json.dumps(signature.to_json()))) == signature


def test_samples_have_the_layouts_strides_and_the_same_values():
    plain = sw.ConvSignature((2, 3, 4, 5), (6, 3, 2, 2))
    permuted = sw.ConvSignature(
        (2, 3, 4, 5), (6, 3, 2, 2), input_layout="chwn", weight_layout="HWIO"
    )
    x, w = permuted.sample_args(seed=3)
    assert (x.stride(), w.stride()) == ((1, 40, 10, 2), (1, 6, 36, 18))
    assert all(map(torch.equal, (x, w), plain.sample_args(seed=3)))


def test_output_channels_are_a_transposed_filters_second_axis():
    signature = sw.ConvSignature((1, 4, 5, 5), (4, 6, 2, 2), transposed=True, weight_layout="OHWI")
    assert signature.weight_layout == "CHWN"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"groups": 3}, r"groups \(3\) must divide in_channels \(4\)"),
        ({"dilation": 9}, "output would be empty"),
        ({"layout": "NHWX"}, "NHWX"),
        ({"direction": "up"}, "direction"),
        ({"stride": 0}, "stride"),
        ({"padding": (1, 2, 3)}, "padding"),
        ({"dtype": torch.int16}, "int16"),
        ({"output_padding": 1}, "transposed"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ValueError, match=message) as raised:
        sw.ConvSignature((1, 4, 8, 8), (4, 4, 3, 3), **fields)
    assert isinstance(raised.value, sw.StridewiseError)


def test_samples_larger_than_memory_are_refused():
    with pytest.raises(sw.TooLargeError, match="GiB"):
        sw.ConvSignature((10**6, 64, 512, 512), (4, 64, 1, 1)).sample_args()
