"""Races, memory that is not ready, and stray addresses. Each wrong kernel has a right twin."""

import numpy as np
import pytest
from support.handwritten_ptx import run, words

from stridewise import SimulationError

BARRIER = "bar.sync 0;"
NEIGHBOUR = "xor.b32 %r9, %own, 4;"
OTHER_WARP = "xor.b32 %r9, %own, 128;"
FILL = "st.shared.u32 [%own], %t;"
COPY = "cp.async.ca.shared.global [%own], [%at0], 4; cp.async.commit_group;"
ACROSS = "xor.b64 %d1, %at0, 128;"

# What the kernel needs in the place of {}, and the error without it.
NEEDS = {
    "read after write": (
        f"{OTHER_WARP} {FILL} {{}} ld.shared.u32 %r1, [%r9];",
        BARRIER,
        "race: reads",
    ),
    "within a warp": (
        f"{NEIGHBOUR} {FILL} {{}} ld.shared.u32 %r1, [%r9];",
        "bar.warp.sync -1;",
        "race: reads",
    ),
    "a warp's sync is not the block's": (
        f"{OTHER_WARP} {FILL} bar.warp.sync -1; {{}} ld.shared.u32 %r1, [%r9];",
        BARRIER,
        "race: reads",
    ),
    "write after read": (
        f"{OTHER_WARP} {FILL} {BARRIER} ld.shared.u32 %r1, [%r9]; {{}} {FILL}",
        BARRIER,
        "race: overwrites .* read",
    ),
    "a later read does not hide one": (
        f"{NEIGHBOUR} {FILL} {BARRIER} ld.shared.u32 %r1, [%r9];"
        f"ld.shared.u32 %r1, [%own]; {{}} {FILL}",
        BARRIER,
        "race: overwrites .* read",
    ),
    "write after write": (
        f"{OTHER_WARP} {FILL} {{}} st.shared.u32 [%r9], %t;",
        BARRIER,
        "race: overwrites .* wrote",
    ),
    "one byte of a word": (
        f"{OTHER_WARP} {FILL} {BARRIER} ld.shared.u32 %r1, [%r9]; {{}} st.shared.u8 [%own+3], 1;",
        BARRIER,
        "race: overwrites",
    ),
    "in one block only": (
        f"{OTHER_WARP} {FILL} setp.eq.u32 %p1, %b, 0; @%p1 {BARRIER}{{}} ld.shared.u32 %r1, [%r9];",
        f"@!%p1 {BARRIER}",
        r"race: reads .*block \(1, 0, 0\)",
    ),
    "different values at once": (
        "mov.u32 %r1, %t; {} st.shared.u32 [%s], %r1; ld.shared.u32 %r2, [%s];",
        "mov.u32 %r1, 5;",
        "different values",
    ),
    "a plain read after shared atomics": (
        f"{FILL} {BARRIER} red.shared.add.u32 [%s], 1; {{}} ld.shared.u32 %r1, [%s];",
        BARRIER,
        "race: reads",
    ),
    "unwritten": (
        "st.shared.u16 [%own], 1; {} ld.shared.u32 %r1, [%own];",
        "st.shared.u16 [%own+2], 1;",
        "nothing has written",
    ),
    "a copy's wait": (
        f"{COPY} {BARRIER} {{}} ld.shared.u32 %r1, [%own];",
        "cp.async.wait_group 0;",
        "has not waited",
    ),
    "the newest group": (
        f"{COPY} {{}} cp.async.wait_group 1; ld.shared.u32 %r1, [%own];",
        "cp.async.commit_group;",
        "has not waited",
    ),
    "a copy's commit": (
        "cp.async.ca.shared.global [%own], [%at0], 4; {}"
        "cp.async.wait_group 0; ld.shared.u32 %r1, [%own];",
        "cp.async.wait_all;",
        "has not waited",
    ),
    "a barrier after the wait": (
        f"{OTHER_WARP} {COPY} {BARRIER} cp.async.wait_group 0; {{}} ld.shared.u32 %r1, [%r9];",
        BARRIER,
        "race: reads",
    ),
    "overwriting a copy": (
        f"{COPY} {{}} {FILL}",
        "cp.async.wait_group 0;",
        "overwrites .* has not waited",
    ),
    "global read after write": (
        f"{ACROSS} st.global.u32 [%at0], 1; {{}} ld.global.u32 %r1, [%d1];",
        BARRIER,
        "race: reads byte 128 of argument 0",
    ),
    "global write after read": (
        f"{ACROSS} ld.global.u32 %r1, [%d1]; ld.global.u32 %r1, [%at0];"
        "{} st.global.u32 [%at0], 1;",
        BARRIER,
        "race: overwrites .* read",
    ),
    "global write after write": (
        f"{ACROSS} st.global.u32 [%at0], 1; {{}} st.global.u32 [%d1], 2;",
        BARRIER,
        "race: overwrites .* wrote",
    ),
    "blocks store different values": (
        "mov.u32 %r1, %b; {} st.global.u32 [%a0], %r1;",
        "mov.u32 %r1, 5;",
        "different values",
    ),
    "a barrier does not order blocks": (
        f"xor.b64 %d1, %at0, 256; {{}} st.global.u32 [%at0], 1;{BARRIER} ld.global.u32 %r1, [%d1];",
        ACROSS,
        "another block wrote",
    ),
    "an atomic against a plain read": (
        "red.global.add.u32 [%a0], 1; {} ld.global.u32 %r1, [%a0];",
        "ret;",
        "race: reads",
    ),
}


@pytest.mark.parametrize("name", NEEDS)
def test_hazard(name):
    body, cure, message = NEEDS[name]
    run(body.format(cure), np.zeros(128, np.uint32), blocks=2)
    with pytest.raises(SimulationError, match=message):
        run(body.format(""), np.zeros(128, np.uint32), blocks=2)


def test_a_race_between_blocks_that_do_not_run_side_by_side():
    body = """setp.eq.u64 %p1, %i, 0; @%p1 st.global.u32 [%a0], 1;
        setp.eq.u32 %p1, %b, 99; @%p1 ld.global.u32 %r1, [%a0];"""
    with pytest.raises(SimulationError, match=r"another block wrote .*block \(99, 0, 0\)"):
        run(body, np.zeros(1, np.uint32), blocks=100, threads=1024)


def test_the_last_block_may_read_what_the_others_released():
    body = """st.global.u32 [%at0], %b; atom.global.{}.gpu.add.u32 %r2, [%a1], 1;
        setp.eq.u32 %p1, %r2, 3; @%p1 ld.global.u32 %r1, [%a0];"""
    run(body.format("acq_rel"), np.zeros(4, "u4"), np.zeros(1, "u4"), blocks=4, threads=1)
    with pytest.raises(SimulationError, match="race"):
        run(body.format("relaxed"), np.zeros(4, "u4"), np.zeros(1, "u4"), blocks=4, threads=1)


def test_a_value_that_its_own_thread_replaces_is_no_race():
    body = "setp.eq.u32 %p1, %t, 0; @%p1 st.global.u32 [%a0], 1; @{} st.global.u32 [%a0], 2;"
    run("setp.eq.u32 %p2, 0, 0;" + body.format("%p2"), np.zeros(1, np.uint32))
    with pytest.raises(SimulationError, match="race"):
        run(body.format("!%p1"), np.zeros(1, np.uint32))


def test_an_element_that_several_threads_load_and_the_first_stores():
    body = """ld.global.u32 %r1, [%a0]; add.u32 %r1, %r1, 1;
        setp.eq.u32 %p1, %t, 0; {} st.global.u32 [%a0], %r1;"""
    run(body.format("@%p1"), np.zeros(1, np.uint32))
    with pytest.raises(SimulationError, match="race"):
        run(body.format(""), np.zeros(1, np.uint32))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 %r1, [%at0+4];", r"byte 256 of argument 0, which has 256 .*thread 63\)"),
        ("st.global.u32 [%at0+-4], 1;", r"byte -4 of argument 0.*thread 0\)"),
        ("ld.global.u32 %r1, [%d5];", "misaligned"),
        ("ld.global.u32 %r1, [0];", "near no argument"),
        ("ld.global.v2.u32 {%r1, %r2}, [%at0];", r"misaligned .*threads 1, 3, 5"),
        ("st.shared.u32 [%s+8192], 1;", "out of bounds"),
        ("st.shared.u32 [%s-4], 1;", "out of bounds"),
        ("st.shared.u32 [%s+2], 1;", "misaligned"),
        (".local .b32 x[2]; st.local.u32 [x+8], 1;", "out of bounds"),
        ("ld.param.u64 %d1, [p0+8];", "out of bounds"),
        ("cp.async.cg.shared.global [%s], [%a0+8], 16;", "misaligned"),
        ("cp.async.cg.shared.global [%s], [%a0], 16, 17;", "source size"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%own];", "misaligned"),
    ],
)
def test_stray_address(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body, np.zeros(64, np.uint32))


def test_a_copy_reads_only_its_source_size():
    """The last thread's word is cut short by the array's end, and the first's address is wild."""
    body = """mul.wide.u32 %d1, %t, 4; add.u64 %d1, %d1, %a1;
        setp.eq.u32 %p1, %t, 0; @%p1 mov.u64 %d1, 1;
        cp.async.ca.shared.global [%own], [%d1], 4, %t; cp.async.wait_all;
        ld.shared.u32 %r1, [%own];"""
    assert words(body, np.full(15, 255, np.uint8), threads=4).tolist() == [0, 255, 65535, 2**24 - 1]


def test_a_copy_that_ignores_its_source():
    body = """setp.eq.u32 %p1, %t, 1; cp.async.ca.shared.global [%own], [%at1], 4, %p1;
        cp.async.wait_all; ld.shared.u32 %r1, [%own];"""
    assert words(body, np.full(3, 7, np.uint32), threads=3).tolist() == [7, 0, 7]


def test_narrow_loads_extend_by_their_type():
    values = np.array([-2], np.int8)
    assert words("ld.global.s8 %r1, [%a1];", values, threads=1)[0] == 2**32 - 2
    assert words("ld.global.u8 %r1, [%a1];", values, threads=1)[0] == 254


@pytest.mark.parametrize(("alignment", "start"), [(16, 1024 + 32), (1024, 2048)])
def test_dynamic_shared_memory_follows_the_static(alignment, start):
    top = f".shared .b8 fixed[20]; .extern .shared .align {alignment} .b8 rest[];"
    assert words("st.shared.u8 [fixed], 1; mov.u32 %r1, rest;", top=top)[0] == start
