"""The arguments, limits, errors and counters of a launch."""

import subprocess
import sys

import numpy as np
import pytest
from support.handwritten_ptx import kernel, run, words

from stridewise import InvalidValueError, SimulationError
from stridewise.simulator import Counters, launch

ONE = (1, 1, 1)
NUMBERS = """.version 8.0
.target sm_80
.address_size 64
.entry k(.param .u64 out, .param .u8 a, .param .s32 b, .param .f32 c, .param .b64 d) {
    .reg .b32 %r<3>; .reg .b64 %d<2>;
    ld.param.u64 %d0, [out]; ld.param.u8 %r0, [a]; ld.param.s32 %r1, [b];
    ld.param.f32 %r2, [c]; ld.param.f64 %d1, [d];
    st.global.v4.b32 [%d0], {%r0, %r1, %r2, 0}; st.global.f64 [%d0+16], %d1;
}"""


def test_numbers_take_their_parameters_types():
    out = np.zeros(1, "u4, i4, f4, u4, f8")
    launch(NUMBERS, "k", ONE, ONE, 0, [out, 200, np.int64(-5), 3, 0.1])
    assert out.item() == (200, -5, 3.0, 0, 0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([0, 0], "takes 5 arguments, not 2"),
        ([0, 256, 0, 0, 0], r"argument 1 is 256, which is no \.u8"),
        ([0, 0, 1.5, 0, 0], r"argument 2 is 1\.5, which is no \.s32"),
        ([np.zeros(8)[::2], 0, 0, 0, 0], "argument 0 must be a contiguous array"),
        ([0, 0, np.zeros(8), 0, 0], "argument 2 is an array"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(InvalidValueError, match=message):
        launch(NUMBERS, "k", ONE, ONE, 0, arguments)


def test_views_keep_their_offsets_and_alias():
    whole = np.zeros(1000, np.uint8)
    body = """st.global.u32 [%a1+5], 77; ld.global.u32 %r2, [%a2];
        cvt.u32.u64 %r1, %a1; and.b32 %r1, %r1, 255; mad.lo.u32 %r1, %r2, 1000, %r1;"""
    assert words(body, whole[3:40], whole[8:60], threads=1)[0] == 77003
    with pytest.raises(SimulationError, match="out of bounds"):
        run("ld.global.u8 %r1, [%a0+37];", whole[3:40], whole[41:])


def test_a_race_through_two_views():
    whole = np.zeros(65, np.uint32)
    with pytest.raises(SimulationError, match="race"):
        run("ld.global.u32 %r1, [%at0]; st.global.u32 [%at1], %r1;", whole[:64], whole[1:])


def test_threads_may_address_different_arrays():
    body = "setp.eq.u32 %p1, %t, 0; selp.b64 %d1, %a1, %a2, %p1; ld.global.u32 %r1, [%d1];"
    assert words(body, np.uint32([5]), np.uint32([6]), threads=3).tolist() == [5, 6, 6]


def test_read_only_arrays():
    constant = np.frombuffer(bytes([9, 0, 0, 0]), np.uint32)
    assert words("ld.global.u32 %r1, [%a1];", constant)[0] == 9
    with pytest.raises(SimulationError, match="argument 0, which is read-only"):
        run("st.global.u32 [%a0], 1;", constant)


def test_a_sample_of_a_grid_of_three_axes():
    body = """mad.lo.u32 %r1, %ctaid.z, %nctaid.y, %ctaid.y; mad.lo.u32 %r1, %r1, %nctaid.x, %b;
        mad.lo.u32 %r1, %r1, %ntid.z, %tid.z; mad.lo.u32 %r1, %r1, %ntid.y, %tid.y;
        mad.wide.u32 %d1, %r1, 4, %a0; red.global.add.u32 [%d1], 1;"""
    counts = np.zeros((24, 6), np.uint32)
    launch(kernel(body, [4]), "k", (2, 3, 4), (5, 2, 3), 0, [counts], blocks=[1, 22])
    np.testing.assert_array_equal(counts.T, [5 * np.isin(range(24), [1, 22])] * 6)
    with pytest.raises(InvalidValueError, match="from 0 to 23"):
        launch(kernel(body, [4]), "k", (2, 3, 4), ONE, 0, [counts], blocks=[24])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 1025}, r"block \(1025, 1, 1\) is not within"),
        ({"blocks": 0}, r"grid \(0, 1, 1\) is not within"),
        ({"directives": ".maxntid 16, 2, 1"}, "more than the 32 threads"),
        ({"directives": ".reqntid 128"}, r"asks for \(128, 1, 1\)"),
        ({"target": "sm_86", "shared": 100 * 1024}, "101376 that a block has on sm_86"),
    ],
)
def test_limits(options, message):
    with pytest.raises(SimulationError, match=message):
        run("", **options)


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("frobnicate.b32 %r1;", "sm_80", "unknown instruction frobnicate"),
        ("add.wrap.u32 %r1, %t, 1;", "sm_80", r"unknown modifier \.wrap"),
        ("add.u32 %r1, %t;", "sm_80", "takes 3 operands"),
        ("add.u32 %r1, %d1, 1;", "sm_80", "a register of 64 bits"),
        ("add.u32 %r40, %t, 1;", "sm_80", "%r40 is not declared"),
        ("mov.u32 %r1, %clock;", "sm_80", "not simulated"),
        ("call elsewhere;", "sm_80", "own functions"),
        ("wgmma.fence.sync.aligned;", "sm_90", "sm_90a alone"),
        ("stmatrix.sync.aligned.m8n8.x1.b16 [%d1], {%t};", "sm_89", "needs sm_90"),
        ("cp.async.wait_all;", "sm_75", "needs sm_80"),
    ],
)
def test_what_cannot_be_decoded(text, target, message):
    with pytest.raises(SimulationError, match=message):
        run(text, target=target)


def test_an_error_names_the_lines_the_block_and_the_threads():
    store, load = "st.shared.u32 [%own], 1", "@%p1 ld.shared.u32 %r1, [%s+12]"
    body = f"/* two\nlines */ setp.eq.u32 %p1, %b, 2;\n{store};\n{load};"
    lines = kernel(body).splitlines()
    with pytest.raises(SimulationError) as raised:
        run(body, blocks=3)
    assert str(raised.value) == (
        f"PTX line {lines.index(load + ';') + 1}: race: reads shared memory at 0x40c, which "
        f"thread 3 wrote on line {lines.index(store + ';') + 1}, with no barrier between "
        f"(k, block (2, 0, 0), threads 0-2, 4-63)\n    {load}"
    )


def counted(setup, instruction, threads=32):
    """The counters of one instruction, in each of two blocks."""
    ptx, by_line = kernel(f"{setup}\n{instruction}", [4]), {}
    total = launch(ptx, "k", (2, 1, 1), (threads, 1, 1), 8192, [np.zeros(4096)], by_line=by_line)
    assert sum(by_line.values(), Counters()) == total
    line = by_line[ptx.splitlines().index(instruction) + 1]
    return {name: count / 2 for name, count in line.items() if count}


def test_instructions_count_once_for_each_warp_that_comes_to_them():
    setup = "setp.gt.u32 %p1, %t, 40; @%p1 ret;"
    assert counted(setup, "@%p1 add.u32 %r1, %t, 1;", threads=128) == {"instructions": 2}


def test_matrix_instructions():
    text = "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {0}, {{%t, %t}}, {{%t}}, {0};"
    counts = counted("", text.format("{%r1, %r2, %r3, %r4}"), threads=96)
    assert counts == {"instructions": 3, "matrix_instructions": 3}


@pytest.mark.parametrize(
    ("stride", "instruction", "asked", "sectors"),
    [
        (4, "ld.global.u32 %r1, [%d1];", 128, 4),
        (4, "ld.global.u32 %r1, [%d1+4];", 128, 5),
        (0, "ld.global.u32 %r1, [%d1];", 128, 1),
        (64, "st.global.u16 [%d1], 1;", 64, 32),
        (16, "@%p1 ld.global.v2.u64 {%d2, %d3}, [%d1];", 48, 2),
        (16, "cp.async.cg.shared.global [%r9], [%d1], 16, %r8;", 24, 2),
    ],
)
def test_sectors(stride, instruction, asked, sectors):
    setup = f"""mad.wide.u32 %d1, %t, {stride}, %a0; mad.lo.u32 %r9, %t, 16, %s;
        setp.lt.u32 %p1, %t, 3; selp.u32 %r8, 8, 0, %p1;"""
    counts = counted(setup, instruction)
    assert (counts["global_bytes"], counts["global_sectors"]) == (asked, sectors)


@pytest.mark.parametrize(
    ("stride", "instruction", "wavefronts", "conflicts"),
    [
        (4, "st.shared.u32 [%r9], 1;", 1, 0),
        (0, "st.shared.u32 [%r9], 1;", 1, 0),
        (1, "st.shared.u8 [%r9], 1;", 1, 0),
        (8, "st.shared.u32 [%r9], 1;", 2, 1),
        (128, "st.shared.u32 [%r9], 1;", 32, 31),
        (132, "st.shared.u32 [%r9], 1;", 1, 0),
        (8, "st.shared.u64 [%r9], 1;", 2, 0),
        (16, "st.shared.v2.u64 [%r9], {1, 1};", 4, 0),
        (32, "cp.async.cg.shared.global [%r9], [%a0], 16, 0;", 8, 4),
        (128, "stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r9], {%t, %t};", 16, 14),
        (144, "stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r9], {%t, %t};", 2, 0),
    ],
)
def test_wavefronts(stride, instruction, wavefronts, conflicts):
    counts = counted(f"mad.lo.u32 %r9, %t, {stride}, %s;", instruction)
    assert (counts["shared_wavefronts"], counts.get("bank_conflicts", 0)) == (wavefronts, conflicts)


def test_counters_are_also_a_mapping():
    counters = Counters(1, 2, 3, 4, 5, 6)
    assert counters["global_bytes"] == counters.global_bytes == 3
    assert Counters(**counters) == counters == dict(counters)
    assert "median_us" not in counters


def test_it_needs_only_numpy():
    check = "import sys, stridewise.simulator; assert not {'torch', 'iree'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    ("target", "body", "least"),
    [
        ("sm_90a", "", "8.0"),
        ("sm_90", "fence.proxy.async;", "8.0"),
        ("sm_80", "ld.shared::cta.u32 %r1, [%s];", "7.8"),
        ("sm_89", "cvt.rn.f16x2.e4m3x2 %r1, %h1;", "8.1"),
    ],
)
def test_a_version_that_is_too_low_is_refused_as_ptxas_would(target, body, least):
    def under(version):
        ptx = kernel(f"ret; {body}", target=target).replace(".version 8.6", f".version {version}")
        launch(ptx, "k", (1, 1, 1), (32, 1, 1), 0, [])

    under(least)
    with pytest.raises(SimulationError, match=f"needs PTX {least}, but the .version is 7"):
        under("7.8" if least != "7.8" else "7.7")
