"""The forms of the matrix instructions that Triton does not emit, and what a wgmma forbids."""

import numpy as np
import pytest
from support.handwritten_ptx import kernel, run, words

from stridewise import SimulationError
from stridewise.simulator import launch

SUMS = "{%r10, %r11, %r12, %r13}"
FENCE = "wgmma.fence.sync.aligned;"
WAIT = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
PUBLISH = "fence.proxy.async; bar.sync 0;"
PRODUCT = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {SUMS}, %d1, %d1, 0, 1, 1, 0, 0;"
FROM_REGISTERS = PRODUCT.replace("%d1, %d1", "{%r4, %r5, %r6, %r7}, %d1").replace(", 0;", ";")
# With no swizzle: 128 bytes between the halves of the depth, and 256 between groups of 8 rows.
FILL = """mad.lo.u32 %r9, %t, 16, %s; st.shared.v4.b32 [%r9], {0, 0, 0, 0};
    mov.b64 %d1, 0x1000080040;"""
READY = f"{FILL} {PUBLISH} {FENCE}"

NEEDS = {
    "reading the sums": (
        f"{READY} {PRODUCT} [] add.f32 %r1, %r10, %r10;",
        WAIT,
        "reads a register",
    ),
    "reading a copy of them": (
        f"{READY} {PRODUCT} mov.b32 %r2, %r10; [] add.f32 %r1, %r2, %r2;",
        WAIT,
        "reads a register",
    ),
    "reading half of one": (
        f"{READY} {PRODUCT} mov.b32 {{%h1, %h2}}, %r10; [] add.u16 %h1, %h2, 1;",
        WAIT,
        "reads a register",
    ),
    "writing the sums": (
        f"{READY} {PRODUCT} [] add.u32 %r10, %t, 1;",
        WAIT,
        "overwrites a register",
    ),
    "writing A": (
        f"{READY} {FROM_REGISTERS} {FROM_REGISTERS} [] add.u32 %r4, %t, 1;",
        WAIT,
        "overwrites a register",
    ),
    "a commit": (
        f"{READY} {PRODUCT} [] wgmma.wait_group.sync.aligned 0; add.f32 %r1, %r10, %r10;",
        "wgmma.commit_group.sync.aligned;",
        "reads a register",
    ),
    "sums in another order": (
        f"{READY} {PRODUCT} [] {PRODUCT.replace('%r10, %r11', '%r11, %r10')}",
        WAIT + FENCE,
        "another shape or order",
    ),
    "the first fence": (f"{FILL} {PUBLISH} [] {PRODUCT}", FENCE, r"no wgmma\.fence"),
    "a fence after a write": (
        f"{READY} add.u32 %r10, %t, 1; [] {PRODUCT}",
        FENCE,
        r"no wgmma\.fence",
    ),
    "a barrier before": (
        f"{FILL} fence.proxy.async; [] {FENCE} {PRODUCT}",
        "bar.sync 0;",
        "race: reads",
    ),
    "a proxy fence before the barrier": (
        f"{FILL} [] bar.sync 0; {FENCE} {PRODUCT}",
        "fence.proxy.async;",
        r"no fence\.proxy",
    ),
    "or after it": (
        f"fence.proxy.async; {FILL} bar.sync 0; [] {FENCE} {PRODUCT}",
        "fence.proxy.async.shared::cta;",
        r"no fence\.proxy",
    ),
    "a proxy fence in every lane that wrote": (
        f"{FILL} and.b32 %r8, %t, 31; setp.eq.u32 %p1, %r8, 0; [] @%p1 {PUBLISH} {FENCE} {PRODUCT}",
        "bar.warp.sync -1;",
        r"no fence\.proxy",
    ),
    "no reserved bit in a descriptor": (
        f"{READY} or.b64 %d1, %d1, 0x4000; [] {PRODUCT}",
        "xor.b64 %d1, %d1, 0x4000;",
        "reserved bits 0x4000",
    ),
    "overwriting in flight": (f"{READY} {PRODUCT} [] bar.sync 0; {FILL}", WAIT, "wgmma in flight"),
    "a barrier after the wait": (
        f"{READY} {PRODUCT} bar.sync 0; {WAIT} [] {FILL}",
        "bar.sync 0;",
        "race: overwrites",
    ),
    "one descriptor": (
        f"{READY} [] {PRODUCT}".replace("[]", "mov.b64 %d2, %d1; add.u64 %d1, %d1, %i; []"),
        "mov.b64 %d1, %d2;",
        "different descriptors",
    ),
    "within shared memory": (
        f"{READY} add.u64 %d1, %d1, 500; [] {PRODUCT}",
        "sub.u64 %d1, %d1, 500;",
        "out of bounds",
    ),
}


@pytest.mark.parametrize("name", NEEDS)
def test_hazard(name):
    body, cure, message = NEEDS[name]
    run(body.replace("[]", cure), threads=128)
    with pytest.raises(SimulationError, match=message):
        run(body.replace("[]", ""), threads=128)


def test_copies_need_a_proxy_fence_unless_that_is_waived():
    def multiply(fence, **options):
        body = f"""mad.lo.u32 %r9, %t, 16, %s; cp.async.cg.shared.global [%r9], [0], 16, 0;
            cp.async.wait_all; {fence} bar.sync 0; mov.b64 %d1, 0x1000080040; {FENCE} {PRODUCT}"""
        launch(kernel(body), "k", (1, 1, 1), (128, 1, 1), 2048, [], **options)

    multiply("", fence_copies=False)
    multiply("fence.proxy.async;")
    with pytest.raises(SimulationError, match=r"copied with cp\.async .* no fence\.proxy"):
        multiply("")


def test_a_warpgroup_has_four_warps():
    with pytest.raises(SimulationError, match="only part of a warpgroup"):
        run(FENCE, threads=96)


def test_one_warpgroup_goes_on_while_the_other_has_not_waited():
    body = f"""{READY} {PRODUCT} setp.lt.u32 %p1, %t, 128; @%p1 bra late;
        {WAIT} add.f32 %r10, %r10, 1.0; bar.sync 0; bra done;
        late: bar.sync 0; {WAIT} done: cvt.rni.u32.f32 %r1, %r10;"""
    assert words(body, threads=256).tolist() == [0] * 128 + [1] * 128


def by_thread(matrix):
    """The four accumulators of each thread, from the manual's figure."""
    thread, register = np.ogrid[: 2 * len(matrix), :4]
    row = thread // 32 * 16 + thread % 32 // 4 + register // 2 * 8
    return matrix[row, thread % 4 * 2 + register % 2]


def small_integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float16)


def multiply_from_shared(image, a_descriptor, b_descriptor, options):
    """`image` is all 16 KiB of shared memory, which starts at 1024."""
    sums = np.zeros((128, 4), np.float32)
    copies = " ".join(
        f"cp.async.cg.shared.global [%r9+{at}], [%at1+{at}], 16;" for at in range(0, 16384, 2048)
    )
    body = f"""mad.lo.u32 %r9, %t, 16, %s; {copies} cp.async.wait_all; {PUBLISH} {FENCE}
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
            {SUMS}, {a_descriptor}, {b_descriptor}, 0, {options};
        {WAIT} st.global.v4.b32 [%at0], {SUMS};"""
    run(body, sums.view("V16"), image.view("V16"), threads=128, shared=16384)
    return sums


def descriptor(offset, leading, stride, swizzle=0):
    return (1024 + offset) // 16 | leading // 16 << 16 | stride // 16 << 32 | swizzle << 62


@pytest.mark.parametrize("transposed", [0, 1])
def test_no_swizzle_and_a_negated_operand(transposed):
    a, b, image = small_integers(64, 16), small_integers(8, 16), np.zeros(8192, np.float16)
    order = (0, 2, 3, 1) if transposed else (0, 2, 1, 3)
    squares = np.concatenate([a, b]).reshape(9, 8, 2, 8).transpose(order)
    image[: squares.size] = squares.reshape(-1)
    descriptors = descriptor(0, 128, 256), descriptor(2048, 128, 256)
    sums = multiply_from_shared(image, *descriptors, f"-1, 1, {transposed}, {transposed}")
    np.testing.assert_array_equal(sums, by_thread(-a @ b.T))


def test_a_swizzled_panel_may_start_at_any_row():
    rows = small_integers(128, 64)
    row, chunk = np.ogrid[:128, :8]
    image = rows.reshape(128, 8, 8)[row, chunk ^ row % 8].reshape(-1)
    descriptors = (descriptor(first * 128 + 32, 16, 1024, swizzle=1) for first in (3, 101))
    sums = multiply_from_shared(image, *descriptors, "1, 1, 0, 0")
    np.testing.assert_array_equal(sums, by_thread(rows[3:67, 16:32] @ rows[101:109, 16:32].T))


def test_mma_of_depth_8_with_f16_accumulators():
    a, b, c = small_integers(16, 8), small_integers(8, 8), small_integers(17, 8)[1:]
    sums = by_thread(c).copy()
    body = """ld.global.v2.b32 {%r1, %r2}, [%at0]; ld.global.v2.b32 {%r3, %r4}, [%at1];
        ld.global.b32 %r5, [%at2];
        mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r1, %r2}, {%r3, %r4}, {%r5}, {%r1, %r2};
        st.global.v2.b32 [%at0], {%r1, %r2};"""
    run(body, sums.view("V8"), by_thread(a).copy().view("V8"), b.view("V4"), threads=32)
    np.testing.assert_array_equal(sums, by_thread(a @ b.T + c))


@pytest.mark.parametrize(
    "text",
    [
        "movmatrix.sync.aligned.m8n8.trans.b16 %r1, %r2;",
        """stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r9], {%r2};
           ld.shared.b32 %r1, [%own];""",
        """st.shared.b32 [%own], %r2;
           ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r1}, [%r9];""",
    ],
)
def test_transposes(text):
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    body = f"ld.global.b32 %r2, [%at1]; mad.lo.u32 %r9, %t, 16, %s; {text}"
    result = words(body, matrix.view(np.uint32), threads=32)
    np.testing.assert_array_equal(result.view(np.uint16).reshape(8, 8), matrix.T)
