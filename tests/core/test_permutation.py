import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stridewise as sw

orders = st.permutations(range(4)).map(sw.Permutation)
CHANNELS_LAST = sw.Permutation((0, 2, 3, 1))


@given(orders, orders)
def test_product_applies_the_right_factor_first(p, q):
    assert (p * q)("abcd") == p(q("abcd"))
    assert p.inverse()(p("abcd")) == tuple("abcd")


@given(orders)
def test_of_recovers_the_memory_order(p):
    tensor = p.inverse()(torch.empty(p((2, 3, 4, 5))))
    assert sw.Permutation.of(tensor) == p
    assert p(tensor).is_contiguous()


def test_between_and_hashing():
    assert {sw.Permutation.between("NCHW", "nhwc"), CHANNELS_LAST} == {CHANNELS_LAST}


def test_size_one_axes_prefer_contiguous_then_channels_last():
    def layout(*shape):
        return sw.Permutation.of(torch.empty(shape).to(memory_format=torch.channels_last))

    assert layout(3, 8, 1, 1) == layout(1, 1, 5, 6) == sw.Permutation(range(4))
    assert layout(1, 8, 1, 6) == CHANNELS_LAST


@pytest.mark.parametrize("axes", [(0, 0, 1), (1, 2), "ab"])
def test_what_is_no_permutation_is_refused(axes):
    with pytest.raises(sw.InvalidValueError, match="permutation"):
        sw.Permutation(axes)
