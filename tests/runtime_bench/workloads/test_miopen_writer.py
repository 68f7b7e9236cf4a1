import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stridewise import ConvSignature
from stridewise.runtime_bench.workloads.miopen_writer import driver_command
from stridewise.runtime_bench.workloads.reading import read_workload


@st.composite
def signatures(draw):
    rank = draw(st.integers(2, 3))

    def per_axis(least, most):
        return [draw(st.integers(least, most)) for _ in range(rank)]

    def layout():
        return "".join(draw(st.permutations("NC" + "DHW"[-rank:])))

    groups, channels, filters = (draw(st.integers(1, 4)) for _ in range(3))
    transposed, stride = draw(st.booleans()), per_axis(1, 3)
    weights = (groups * channels, filters) if transposed else (groups * filters, channels)
    return ConvSignature(
        (draw(st.integers(0, 100)), groups * channels, *per_axis(9, 40)),
        (*weights, *per_axis(1, 4)),
        stride=stride,
        padding=per_axis(0, 3),
        dilation=per_axis(1, 2),
        groups=groups,
        bias=draw(st.booleans()),
        transposed=transposed,
        output_padding=[draw(st.integers(0, step - 1)) * transposed for step in stride],
        dtype=draw(st.sampled_from(["f32", "f16", "bf16"])),
        input_layout=layout(),
        weight_layout=layout(),
        output_layout=layout(),
        direction=draw(st.sampled_from(["forward", "input_grad", "weight_grad"])),
    )


@settings(max_examples=150)
@given(signatures())
def test_a_command_reads_back_as_its_one_case(signature):
    words = driver_command(signature)
    line = " ".join(words)
    assert shlex.join(words) == line
    for form in (words, [line]):
        workload = read_workload(form)
        assert [(case.signature, case.count) for case in workload.cases] == [(signature, 1)]
        assert workload.warnings == []


@pytest.mark.parametrize(
    "signature",
    [
        ConvSignature((1, 2, 8), (2, 2, 3)),
        ConvSignature((1, 2, 8, 8), (2, 2, 3, 3), padding=((0, 1), 1)),
        ConvSignature((1, 2, 8, 8), (2, 2, 3, 3), transposed=True, dilation=2, output_padding=1),
    ],
)
def test_none_where_the_grammar_cannot_say_it(signature):
    assert driver_command(signature) is None
