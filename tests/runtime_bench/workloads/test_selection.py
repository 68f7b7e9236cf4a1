import pytest
import torch

import stridewise as sw
from stridewise.runtime_bench.workloads.selection import Selection
from stridewise.runtime_bench.workloads.workload import Case


def cases(*shapes):
    return [Case(sw.ConvSignature(s, (4, s[1], *[1] * (len(s) - 2))), "here", 2) for s in shapes]


def test_cases_that_become_equal_merge():
    given = cases((2, 3, 8, 8), (4, 3, 8, 8), (4, 5, 8, 8))
    chosen = Selection(batch=1, dtype="bf16").apply(given)
    assert [(c.signature.input_shape[:2], c.count) for c in chosen] == [((1, 3), 4), ((1, 5), 2)]
    assert {case.signature.dtype for case in chosen} == {torch.bfloat16}
    assert [case.count for case in given] == [2, 2, 2]


def test_a_sample_is_seeded_and_has_each_case_in_every_layout():
    given = cases(*((1, channels, 8) for channels in range(1, 50)))
    first, again, other = (
        Selection(sample=5, seed=seed, layouts=["NCHW", "nhwc/OIHW/NCHW"]).apply(given)
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert [case.signature.input_layout for case in first] == ["NCW", "NWC"] * 5
    assert {case.signature.output_layout for case in first} == {"NCW"}


def test_a_filter_reads_names():
    (case,) = Selection(pattern=r"x5x").apply(cases((2, 3, 8, 8), (4, 5, 8, 8)))
    assert case.signature.input_shape[1] == 5


@pytest.mark.parametrize(
    "choice", [{"pattern": "("}, {"dtype": "int16"}, {"layouts": ["NHWX"]}, {"layouts": ["A/B"]}]
)
def test_bad_choices_are_refused(choice):
    with pytest.raises(sw.InvalidValueError):
        Selection(**choice).apply(cases((2, 3, 8, 8)))
