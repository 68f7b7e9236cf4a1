"""Index arithmetic against Python's: the emitted ops are interpreted, whatever was folded."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st
from iree.compiler import ir

from stridewise.passes.ir.index import IndexMath, bounds, unflatten

OPS = {
    "addi": operator.add,
    "muli": operator.mul,
    "divui": lambda a, b: a % 2**64 // b,
    "remui": lambda a, b: a % 2**64 % b,
    "minsi": min,
    "maxsi": max,
    "andi": operator.and_,
    "ori": operator.or_,
    "select": lambda condition, a, b: a if condition else b,
}
SIGNED_LESS = 2
STEPS = {
    "add": (lambda m, a, b, n: a + b, lambda a, b, n: a + b),
    "subtract": (lambda m, a, b, n: a - b, lambda a, b, n: a - b),
    "shift": (lambda m, a, b, n: 3 - n - a, lambda a, b, n: 3 - n - a),
    "scale": (lambda m, a, b, n: a * (n - 2), lambda a, b, n: a * (n - 2)),
    "divide": (lambda m, a, b, n: a // n, lambda a, b, n: a // n),
    "modulo": (lambda m, a, b, n: a % n, lambda a, b, n: a % n),
    "min": (lambda m, a, b, n: m.min(a, b), lambda a, b, n: min(a, b)),
    "max": (lambda m, a, b, n: m.max(a, b), lambda a, b, n: max(a, b)),
    "less": (lambda m, a, b, n: m.choose(m.less(a, b), a, n), lambda a, b, n: a if a < b else n),
    "within": (
        lambda m, a, b, n: m.choose(m.within(a, n), b, 1),
        lambda a, b, n: b if 0 <= a < n else 1,
    ),
    "either": (
        lambda m, a, b, n: m.choose(m.any(m.less(a, n), m.all(m.less(b, n), m.less(0, b))), 1, 0),
        lambda a, b, n: int(a < n or 0 < b < n),
    ),
    "lookup": (
        lambda m, a, b, n: m.lookup([4, 6, 1, n], a % 4),
        lambda a, b, n: [4, 6, 1, n][a % 4],
    ),
    "unflatten": (lambda m, a, b, n: unflatten(a, [99, n, 2])[1], lambda a, b, n: a // 2 % n),
}
NOT_NEGATIVE = ("divide", "modulo", "lookup", "unflatten")

ranges = st.lists(st.integers(-4, 12), min_size=3, max_size=3).map(sorted)
steps = st.tuples(
    st.sampled_from(list(STEPS)), st.integers(0, 99), st.integers(0, 99), st.integers(1, 6)
)


def interpreted(value, known):
    if value not in known:
        op = value.owner.operation
        name, given = op.name.removeprefix("arith."), [interpreted(v, known) for v in op.operands]
        if name == "constant":
            known[value] = op.attributes["value"].value
        elif name == "cmpi":
            a, b = (
                given
                if op.attributes["predicate"].value == SIGNED_LESS
                else (n % 2**64 for n in given)
            )
            known[value] = a < b
        else:
            known[value] = OPS[name](*given)
    return known[value]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(ranges, min_size=1, max_size=3), st.lists(steps, min_size=1, max_size=8))
def test_any_expression_has_pythons_value_and_stays_within_its_bounds(variables, program):
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            math, pairs, known = IndexMath(), [], {}
            for low, actual, high in variables:
                value = module.body.add_argument(math.index_type, ir.Location.unknown())
                known[value] = actual
                pairs.append((math.variable(value, low, high), actual))
            for name, first, second, n in program:
                (a, plain_a), (b, plain_b) = pairs[first % len(pairs)], pairs[second % len(pairs)]
                if plain_a < 0 and name in NOT_NEGATIVE:
                    continue
                index, expected = STEPS[name][0](math, a, b, n), STEPS[name][1](plain_a, plain_b, n)
                assert interpreted(math.value(index), known) == expected
                assert bounds(index)[0] <= expected <= bounds(index)[1]
                pairs.append((index, expected))
