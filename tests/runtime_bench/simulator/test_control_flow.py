import numpy as np
import pytest
from support.handwritten_ptx import kernel, run, words

from stridewise import SimulationError
from stridewise.simulator import launch

THREAD = np.arange(64)


def test_each_thread_and_block_has_its_own_trip_count():
    body = """mov.u32 %r1, 0; mul.lo.u32 %r2, %t, %b;
        again: setp.eq.u32 %p1, %r2, 0; @%p1 bra done;
        add.u32 %r1, %r1, %r2; sub.u32 %r2, %r2, 1; bra again;
        done:"""
    trips = np.outer(range(3), THREAD).reshape(-1)
    np.testing.assert_array_equal(words(body, blocks=3), trips * (trips + 1) // 2)


def test_threads_meet_again_after_a_block_at_the_end_of_the_text():
    body = """and.b32 %r2, %t, 1; setp.eq.u32 %p1, %r2, 0; @%p1 bra cold;
        joined: activemask.b32 %r1; bra done;
        cold: bra joined;
        done:"""
    assert set(words(body)) == {0xFFFFFFFF}


def test_a_shuffle_waits_for_lanes_that_are_still_in_a_loop():
    body = """mov.u32 %r2, 0; mov.u32 %r3, %t; setp.eq.u32 %p2, %t, 0;
        again: atom.global.add.u32 %r4, [%a1], 1; add.u32 %r2, %r2, 1;
        setp.le.u32 %p1, %r2, %t; @%p1 bra again;
        shfl.sync.idx.b32 %r1, %r2, 31, 31, -1;"""
    np.testing.assert_array_equal(words(body, np.zeros(1, np.uint32)), THREAD // 32 * 32 + 32)


def test_early_exits_of_threads_and_of_whole_blocks():
    body = """setp.eq.u32 %p1, %b, 1; @%p1 ret; bar.sync 0;
        setp.ge.u32 %p1, %t, 5; @%p1 exit; mov.u32 %r1, 1;"""
    assert words(body, blocks=3, threads=40).reshape(3, 40).sum(axis=1).tolist() == [5, 0, 5]


@pytest.mark.parametrize("seed", range(20))
def test_random_jumps_against_one_thread_at_a_time(seed):
    """Each stage stirs a hash, and jumps anywhere on one of its bits while there is fuel."""
    random = np.random.default_rng(seed)
    stages = random.integers(0, [12, 20, 1000], (12, 3)).tolist()
    body = "mul.lo.u32 %r1, %b, 0x51f3; mov.u32 %r2, 0; mov.u32 %r3, 0;" + "".join(
        f"""stage{number}: mad.lo.u32 %r{number + 10}, %r1, 0x9e3779b1, {"%t" if term % 3 else "1"};
        add.u32 %r1, %r{number + 10}, %r3; add.u32 %r2, %r2, 1;
        bfe.u32 %r4, %r1, {bit}, 1; setp.eq.u32 %p1, %r4, 0; @!%p1 mov.u32 %r3, {term};
        setp.lt.and.u32 %p1, %r2, 20, %p1; @%p1 bra stage{target};"""
        for number, (target, bit, term) in enumerate(stages)
    )

    def alone(block, thread):
        value, fuel, kept, number = block * 0x51F3, 0, 0, 0
        while number < len(stages):
            target, bit, term = stages[number]
            value = (value * 0x9E3779B1 + (thread if term % 3 else 1) + kept) % 2**32
            fuel, clear = fuel + 1, not value >> bit & 1
            kept = kept if clear else term
            number = target if clear and fuel < 20 else number + 1
        return value

    expected = [alone(block, thread) for block in range(3) for thread in range(40)]
    assert words(body, blocks=3, threads=40).tolist() == expected


def test_a_table_of_labels():
    body = """rem.u32 %r2, %t, 3; table: .branchtargets one, two, one; brx.idx %r2, table;
        one: mov.u32 %r1, 1; bra done; two: mov.u32 %r1, 2; done:"""
    np.testing.assert_array_equal(words(body), 1 + (THREAD % 3 == 1))


def test_scopes_have_their_own_registers_and_labels():
    scope = "{ .reg .b32 %r2; mov.u32 %r2, 7; bra over; trap; over: add.u32 %r1, %r1, %r2; }"
    body = f"mov.u32 %r1, 0; mov.u32 %r2, 100; {scope} {scope} add.u32 %r1, %r1, %r2;"
    assert set(words(body)) == {114}


def test_calls_tables_and_generic_addresses():
    top = """.const .align 4 .u32 table[3] = {10, 20, 30};
        .func (.param .b32 out) fetch(.param .b64 where) {
            .reg .b64 %x; .reg .b32 %y;
            ld.param.b64 %x, [where]; ld.u32 %y, [%x]; st.param.b32 [out], %y; ret; }"""
    body = """.local .align 4 .b8 stack[4]; st.local.u32 [stack], %t; st.shared.u32 [%own], 7;
        cvt.u64.u32 %d1, %own; cvta.shared.u64 %d1, %d1;
        setp.lt.u32 %p1, %t, 2; @%p1 cvta.local.u64 %d1, stack;
        setp.eq.u32 %p1, %t, 2; @%p1 cvta.const.u64 %d1, table+8;
        { .param .b64 x; .param .b32 y;
          st.param.b64 [x], %d1; call.uni (y), fetch, (x); ld.param.b32 %r1, [y]; }"""
    assert words(body, top=top, threads=5).tolist() == [0, 1, 30, 7, 7]


PRODUCER_AND_CONSUMER = """
    mov.u32 %r1, 0; mov.u32 %r2, 0; setp.lt.u32 %p1, %t, 32; @%p1 bra consume;
    setp.ge.u32 %p1, %t, 64; @%p1 bra done;
    produce: add.u32 %r2, %r2, 1; st.shared.u32 [%own], %r2; bar.arrive 1, 64; {wait}
    setp.lt.u32 %p2, %r2, 4; @%p2 bra produce; bra done;
    consume: add.u32 %r2, %r2, 1; bar.sync 1, 64; ld.shared.u32 %r3, [%own+128]; {signal}
    add.u32 %r1, %r1, %r3; setp.lt.u32 %p2, %r2, 4; @%p2 bra consume;
    done:"""


def test_named_barriers_between_specialized_warps():
    body = PRODUCER_AND_CONSUMER.format(wait="bar.sync 2, 64;", signal="bar.arrive 2, 64;")
    assert words(body, threads=96, blocks=2).tolist() == ([10] * 32 + [0] * 64) * 2


def test_a_producer_that_does_not_wait_for_its_consumer():
    with pytest.raises(SimulationError, match="arrives twice at barrier 1"):
        run(PRODUCER_AND_CONSUMER.format(wait="", signal=""), threads=96)


def test_order_is_passed_along_a_chain_of_barriers():
    body = """shr.u32 %r2, %t, 5; table: .branchtargets first, second, third; brx.idx %r2, table;
        first: st.shared.u32 [%own], 9; bar.arrive 1, 64; ret;
        second: {} ret;
        third: bar.sync 2, 64; ld.shared.u32 %r1, [%own-256];"""
    assert words(body.format("bar.sync 1, 64; bar.arrive 2, 64;"), threads=96)[-1] == 9
    with pytest.raises(SimulationError, match=r"race|nothing has written"):
        words(body.format("bar.arrive 2, 64; bar.sync 1, 64;"), threads=96)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("setp.lt.u32 %p1, %t, 32; @%p1 bra out; bar.sync 0; out:", r"never reach .*threads 32-63"),
        ("setp.lt.u32 %p1, %t, 5; @%p1 bar.sync 0;", r"never reach .*threads 0-4"),
        ("shr.u32 %r1, %t, 5; bar.sync %r1;", "never reach"),
        ("bar.sync 1, 96;", "never reach"),
        ("bar.sync 1, 48;", "multiple of 32"),
        ("bar.sync 16;", "only 16 barriers"),
        ("shfl.sync.idx.b32 %r1, %t, 0, 31, 0xffff;", "not in its own member mask"),
        ("setp.lt.u32 %p1, %t, 5; @%p1 shfl.sync.idx.b32 %r1, %t, 0, 31, -1;", "skips"),
        (
            "setp.lt.u32 %p1, %t, 5; @%p1 ret; movmatrix.sync.aligned.m8n8.trans.b16 %r1, %t;",
            "only part of a warp",
        ),
        ("setp.eq.u32 %p1, %t, 7; @%p1 trap;", r"trapped .*thread 7\)"),
        ("again: bra again;", "endless loop"),
        (
            "again: ld.volatile.global.u32 %r1, [%a0]; setp.eq.u32 %p1, %r1, 0; @%p1 bra again;",
            "endless loop",
        ),
    ],
)
def test_threads_that_cannot_go_on(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body, np.zeros(1, np.uint32))


def test_the_limit_on_loops():
    ptx = kernel("mov.u32 %r1, 0; L: add.u32 %r1, %r1, 1; setp.le.u32 %p1, %r1, 500; @%p1 bra L;")
    launch(ptx, "k", (1, 1, 1), (1, 1, 1), 0, [], loop_limit=500)
    with pytest.raises(SimulationError, match="endless loop"):
        launch(ptx, "k", (1, 1, 1), (1, 1, 1), 0, [], loop_limit=499)
