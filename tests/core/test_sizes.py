import operator
import pickle

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stridewise.core.sizes import (
    DynamicShapeError,
    Symbol,
    clamped,
    ends,
    largest,
    read_size,
    smallest,
    with_sizes,
)

N, M = Symbol("n", 8).size, Symbol("m", 5, 2, 40).size
ON_SIZES_AND_INTS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul)),
    (largest, max),
    (smallest, min),
    (lambda a, b: clamped(a - b, 1, 9), lambda a, b: min(max(a - b, 1), 9)),
]
DIVISORS = st.sampled_from([2, 3, 4, 16, -3, "n", "m"])
FORMULAS = st.recursive(
    st.sampled_from(["n", "m", "n", "m", -7, -1, 1, 2, 3, 16]),
    lambda inner: (
        st.tuples(st.sampled_from(ON_SIZES_AND_INTS), inner, inner)
        | st.tuples(
            st.sampled_from([(operator.floordiv,) * 2, (operator.mod,) * 2]), inner, DIVISORS
        )
    ),
    max_leaves=5,
)


def computed(formula, values, side):
    if not isinstance(formula, tuple):
        return values.get(formula, formula)
    return formula[0][side](*(computed(part, values, side) for part in formula[1:]))


@settings(max_examples=300)
@given(FORMULAS, st.integers(1, 70), st.integers(2, 40))
def test_a_size_has_the_value_that_ints_give_and_keeps_it_when_stored(formula, n, m):
    size, values = computed(formula, {"n": N, "m": M}, 0), {"n": n, "m": m}
    assume(not isinstance(size, int))
    wanted = computed(formula, values, 1)
    for each in size, read_size(repr(size)), pickle.loads(pickle.dumps(size)):
        assert with_sizes(each, values) == wanted
    assert ends(size)[0] <= wanted <= ends(size)[1]


def test_what_is_always_the_same_is_an_int():
    assert [(4 * N + 3) // 4 - N, 6 * N * M // (2 * M) - 3 * N, 8 * N % 4, M // 41] == [0] * 4


@pytest.mark.parametrize("use", [range, float, lambda n: n < 9, lambda n: n * 0.5, lambda n: n > M])
def test_nothing_follows_the_example(use):
    with pytest.raises(DynamicShapeError):
        use(N)


@pytest.mark.parametrize("text", ["__import__('os')", "n", "n(8)**2", "1//0", ""])
def test_other_text_is_no_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        read_size(text)
