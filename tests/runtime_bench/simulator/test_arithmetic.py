"""Single instructions against Python's unbounded integers and fractions."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from support.handwritten_ptx import evaluate, run, words

COUNT = 256
INF, NAN = np.inf, np.nan


def integers(dtype, seed):
    """The edges, which meet each other across seeds, and then random values."""
    limits = np.iinfo(dtype)
    edges = [1, 2, limits.max, limits.max - 1, limits.min or 3, limits.min + 1, limits.max // 2]
    values = np.random.default_rng(seed).integers(limits.min, limits.max, COUNT, dtype)
    values[:49] = [pair[seed % 2] for pair in itertools.product(edges, edges)]
    values[200:] >>= limits.bits - 6
    return values | (values == 0)


def toward_zero(a, b):
    return int(Fraction(a, b))


INTEGER_OPS = {
    "add": lambda n, a, b: a + b,
    "sub": lambda n, a, b: a - b,
    "mul.lo": lambda n, a, b: a * b,
    "mul.hi": lambda n, a, b: a * b >> n,
    "mad.hi": lambda n, a, b, c: (a * b >> n) + c,
    "div": lambda n, a, b: toward_zero(a, b),
    "rem": lambda n, a, b: a - toward_zero(a, b) * b,
    "min": lambda n, a, b: min(a, b),
    "max": lambda n, a, b: max(a, b),
    "sad": lambda n, a, b, c: abs(a - b) + c,
}


@pytest.mark.parametrize("scalar", ["u16", "s16", "u32", "s32", "u64", "s64"])
def test_integer_arithmetic(scalar):
    bits = int(scalar[1:])
    dtype = np.dtype(f"{'i' if scalar[0] == 's' else 'u'}{bits // 8}")
    for name, reference in INTEGER_OPS.items():
        operands = [integers(dtype, seed) for seed in range(reference.__code__.co_argcount - 1)]
        expected = [reference(bits, *map(int, row)) % 2**bits for row in zip(*operands)]
        assert evaluate(f"{name}.{scalar}", f"u{bits // 8}", *operands).tolist() == expected, name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shl.b32 %r1, 1, 32", 0),
        ("shr.s32 %r1, -8, 300", 0xFFFFFFFF),
        ("shr.u32 %r1, -8, 28", 15),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r1, 5, 9, 40", 9),
        ("bfe.u32 %r1, 0xabcd, 4, 8", 0xBC),
        ("bfe.s32 %r1, 0xabcd, 4, 8", 0xFFFFFFBC),
        ("bfe.s32 %r1, 0x80000000, 28, 8", 0xFFFFFFF8),
        ("bfe.s32 %r1, -1, 4, 0", 0),
        ("bfi.b32 %r1, 0x1f5, 0xffff, 4, 8", 0xFF5F),
        ("bmsk.clamp.b32 %r1, 4, 40", 0xFFFFFFF0),
        ("szext.wrap.s32 %r1, 0x1f0, 8", 0xFFFFFFF0),
        ("prmt.b32 %r1, 0x33221100, 0x87665544, 0xf451", 0xFF445511),
        ("prmt.b32.b4e %r1, 0x33221100, 0x77665544, 1", 0x66770011),
        ("lop3.b32 %r1, 0xf0, 0xcc, 0xaa, 0x6a", 0x6A),
        ("popc.b64 %r1, -2", 63),
        ("clz.b32 %r1, 0", 32),
        ("clz.b64 %r1, 256", 55),
        ("brev.b32 %r1, 0x103", 0xC0800000),
        ("bfind.s32 %r1, -9", 3),
        ("bfind.u32 %r1, 0", 0xFFFFFFFF),
        ("bfind.shiftamt.u32 %r1, 16", 27),
        ("dp4a.u32.s32 %r1, 0xff020304, 0xff010101, 1000", 754),
        ("dp2a.hi.s32.u32 %r1, 0xffff0002, 0x03040506, 0", 5),
        ("mul24.lo.s32 %r1, 0xffffff, 5", 0xFFFFFFFB),
        ("mul.wide.s16 %r1, -300, 300", 2**32 - 90000),
        ("add.sat.s32 %r1, 0x7fffffff, 1", 0x7FFFFFFF),
        ("max.s16x2 %r1, 0xffff0005, 0x0001fffe", 0x00010005),
        ("add.cc.u32 %r2, -1, 1; addc.cc.u32 %r2, -1, 0; addc.u32 %r1, 5, 0", 6),
        ("sub.cc.u32 %r2, 0, 1; subc.u32 %r1, 5, 0", 4),
        ("mad.lo.cc.u32 %r2, -1, 1, 1; madc.hi.u32 %r1, -1, 4, 10", 14),
        ("cvt.sat.u8.s32 %r1, -4", 0),
        ("mov.b32 %r2, 0x180; cvt.s32.s8 %r1, %r2", 0xFFFFFF80),
        ("mov.b64 {%r2, %r1}, 0x700000002", 7),
        ("mov.b16 %h1, 1; mov.b16 %h2, 2; mov.b32 %r1, {%h1, %h2}", 0x20001),
        ("slct.u32.s32 %r1, 1, 2, -1", 2),
        ("set.lt.f32.s32 %r1, -1, 0", 0x3F800000),
        ("set.gt.u32.f16x2 %r1, 0x3c000000, 0", 0xFFFF0000),
        ("setp.eq.u32 %p3, 0, 1; setp.hi.or.u32 %p1|%p2, -1, 1, %p3; selp.u32 %r1, 1, 2, %p2", 2),
        ("setp.ne.f32 %p1, 0f7FC00000, 1.0; selp.u32 %r1, 1, 2, %p1", 2),
        ("setp.ltu.f32 %p1, 0f7FC00000, 1.0; selp.u32 %r1, 1, 2, %p1", 1),
        ("testp.subnormal.f32 %p1, 0f00000001; selp.u32 %r1, 1, 2, %p1", 1),
        ("add.ftz.f32 %r1, 0f80000001, 0f80000001", 0x80000000),
        ("add.rm.f32 %r1, 1.0, -1.0", 0x80000000),
        ("add.sat.f32 %r1, 0f7FC00000, 1.0", 0),
        ("min.f32 %r1, 0f00000000, 0f80000000", 0x80000000),
        ("max.f32 %r1, 0f7FC00000, 1.0", 0x3F800000),
        ("max.NaN.f16x2 %r1, 0x7e000000, 0x3c003c00", 0x7FFF3C00),
        ("fma.rn.relu.bf16x2 %r1, 0x40004000, 0xc0004000, 0x3f803f80", 0x40A0),
        ("copysign.f32 %r1, -1.0, 2.0", 0xC0000000),
        ("div.approx.f32 %r1, 0f7F000000, 0f7F000000", 0),
        ("ex2.approx.ftz.f32 %r1, -130.0", 0),
        ("cvt.rna.tf32.f32 %r1, 0f3F801000", 0x3F802000),
        ("cvt.rn.tf32.f32 %r1, 0f3F801000", 0x3F800000),
        ("cvt.rn.f16x2.f32 %r1, 1.0, 2.0", 0x3C004000),
        ("cvt.rn.satfinite.f16x2.f32 %r1, 1e9, -1e9", 0x7BFFFBFF),
        ("cvt.rn.relu.bf16x2.f32 %r1, -1.0, 0f3F818000", 0x3F82),
        ("cvt.rn.satfinite.e4m3x2.f32 %h1, 1e9, -1.0; cvt.rn.f16x2.e4m3x2 %r1, %h1", 0x5F00BC00),
        ("cvt.rn.f32.u64 %r1, 0x8000008000000001", 0x5F000001),
        ("cvt.rz.f32.s32 %r1, 0x7fffffff", 0x4EFFFFFF),
        ("cvt.rmi.f32.f32 %r1, -0.5", 0xBF800000),
    ],
)
def test_corner(text, expected):
    assert words(text + ";", threads=1)[0] == expected


@pytest.mark.parametrize(
    "text",
    [
        "mov.b64 %d1, {1.0, 2.0}; fma.rn.f32x2 %d1, %d1, %d1, %d1; mov.b64 {_, %r1}, %d1;",
        "mov.b16 %h1, 0x4000; fma.rn.f32.f16 %r1, %h1, %h1, 2.0;",
        "cvt.rn.f32.u32 %r2, %t; sub.f32 %r2, 37.0, %r2; redux.sync.min.f32 %r1, %r2, -1;",
    ],
)
def test_arithmetic_from_sm_100(text):
    assert words(text, target="sm_100a").view(np.float32)[0] == 6


def rounded(exact, dtype, rounding):
    """Picks between the two floats around a fraction."""
    guess = dtype(float(exact))
    near = [np.nextafter(guess, dtype(-INF)), guess, np.nextafter(guess, dtype(INF))]
    below = max(x for x in near if Fraction(float(x)) <= exact)
    above = min(x for x in near if Fraction(float(x)) >= exact)
    if rounding == "rn":
        return min(
            (below, above),
            key=lambda x: (abs(Fraction(float(x)) - exact), int(x.view(f"u{x.itemsize}")) % 2),
        )
    return below if rounding == "rm" or (rounding == "rz" and exact > 0) else above


FLOAT_OPS = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [(np.float16, "rn"), *itertools.product([np.float32, np.float64], ["rn", "rz", "rm", "rp"])],
)
def test_floats_round_once(dtype, rounding):
    random = np.random.default_rng(0)
    values = (random.standard_normal((3, 96)) * 2.0 ** random.integers(-6, 5, (3, 96))).astype(
        dtype
    )
    values[2, :32] = -values[0, :32] * values[1, :32]
    for name, reference in FLOAT_OPS.items():
        if (name, dtype) != ("div", np.float16):
            operands = values[: reference.__code__.co_argcount]
            exact = [reference(*(Fraction(float(x)) for x in row)) for row in operands.T]
            result = evaluate(f"{name}.{rounding}.f{8 * values.itemsize}", dtype, *operands)
            assert result.tolist() == [rounded(x, dtype, rounding) for x in exact], name


@pytest.mark.parametrize("scale", [1.0, 2.0**-126 / 8])
def test_fma_does_not_round_twice(scale):
    """The exact sum is just short of a tie, and in f64 it is the tie."""
    step = np.spacing(np.float32(scale))
    a, b = np.float32(2.0**-24 * (1 + 2.0**-23)), np.float32(float(step) * 2**23 * (1 - 2.0**-23))
    c = np.float32(scale) + step
    assert np.float32(float(a) * float(b) + float(c)) != c
    assert evaluate("fma.rn.f32", np.float32, [a], [b], [c])[0] == c


@pytest.mark.parametrize(
    ("opcode", "dtype", "expected"),
    [
        ("cvt.rni.s32.f32", np.int32, [2, -2, 0, 2**31 - 1, -(2**31), 70000]),
        ("cvt.rpi.u16.f32", np.uint16, [3, 0, 0, 65535, 0, 65535]),
        ("cvt.rzi.s64.f32", np.int64, [2, -1, -(2**63), 2**63 - 1, -(2**63), 70000]),
        ("cvt.rn.f16.f32", np.float16, [2.5, -1.5, NAN, INF, -INF, INF]),
        ("cvt.rz.f16.f32", np.float16, [2.5, -1.5, NAN, INF, -65504, 65504]),
        ("cvt.sat.f32.f32", np.float32, [1, 0, 0, 1, 0, 1]),
    ],
)
def test_conversions_at_the_limits(opcode, dtype, expected):
    values = np.array([2.5, -1.5, NAN, INF, -1e30, 70000], np.float32)
    np.testing.assert_array_equal(evaluate(opcode, dtype, values), np.array(expected, dtype))


def test_bf16_rounds_as_ml_dtypes_does():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    values = integers(np.uint32, 0) & np.uint32(0xBFFFC000)
    expected = values.view(np.float32).astype(bfloat16).view(np.uint16)
    np.testing.assert_array_equal(evaluate("cvt.rn.bf16.f32", np.uint16, values), expected)


LANE = np.arange(64) % 32
FIRST = np.arange(64) - LANE


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shfl.sync.bfly.b32 %r1, %t, 5, 31, -1", FIRST + (LANE ^ 5)),
        ("shfl.sync.up.b32 %r1, %t, 3, 0, -1", FIRST + np.where(LANE < 3, LANE, LANE - 3)),
        ("shfl.sync.down.b32 %r1, %t, 2, 0x181f, -1", FIRST + LANE + 2 * (LANE % 8 < 6)),
        ("shfl.sync.idx.b32 %r1, %t, 1, 0x101f, -1", FIRST + LANE // 16 * 16 + 1),
        ("shfl.sync.up.b32 %r2|%p1, %t, 3, 0, -1; selp.u32 %r1, 1, 0, %p1", LANE >= 3),
        ("setp.lt.u32 %p1, %t, 35; vote.sync.ballot.b32 %r1, !%p1, -1", (FIRST > 0) * 0xFFFFFFF8),
        (
            "setp.lt.u32 %p1, %t, 35; vote.sync.all.pred %p2, %p1, -1; selp.u32 %r1, 1, 0, %p2",
            FIRST == 0,
        ),
        ("redux.sync.add.u32 %r1, %t, -1", FIRST * 32 + 496),
        (
            "and.b32 %r2, %t, 16; shl.b32 %r2, 0xffff, %r2; redux.sync.min.s32 %r1, %t, %r2",
            FIRST + LANE // 16 * 16,
        ),
        ("and.b32 %r2, %t, 1; match.any.sync.b32 %r1, %r2, -1", 0x55555555 << LANE % 2),
        ("elect.sync _|%p1, -1; selp.u32 %r1, 1, 0, %p1", LANE == 0),
        (
            "mov.u32 %r1, 0; setp.lt.u32 %p1, %t, 4; @%p1 activemask.b32 %r1",
            15 * (FIRST + LANE < 4),
        ),
        ("setp.lt.u32 %p1, %t, 35; bar.red.popc.u32 %r1, 0, %p1", 35),
    ],
)
def test_exchanges_between_lanes(text, expected):
    np.testing.assert_array_equal(words(text + ";"), expected)


def test_atomics_give_each_thread_its_turn():
    counters = np.zeros(2, np.uint32)
    tickets = words(
        "atom.global.add.u32 %r1, [%a1], 1; red.inc.u32 [%a1+4], 9;", counters, blocks=3
    )
    assert sorted(tickets) == list(range(192))
    assert counters.tolist() == [192, 2]


def test_atomics_in_shared_memory():
    body = """st.shared.u32 [%own], 0; bar.sync 0;
        red.shared.max.u32 [%s], %t; bar.sync 0; ld.shared.u32 %r1, [%s];"""
    assert set(words(body, blocks=2)) == {63}


def test_atomics_on_vectors_of_halves():
    sums = np.zeros(4, np.float16)
    run("red.global.add.noftz.v2.f16x2 [%a0], {0x40003c00, 0xbc003800};", sums)
    assert sums.tolist() == [64, 128, 32, -64]
