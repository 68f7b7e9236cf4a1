from dataclasses import replace

import pytest
from support.made_up import ENVIRONMENT, HOSTILE_NAME, case, failed, kernel, timing

from stridewise import Profile
from stridewise.runtime_bench.profiles import units
from stridewise.runtime_bench.profiles.ceilings import Roof
from stridewise.runtime_bench.profiles.table import print_profile, profile_lines

LONG_NAME = "conv 4x1024x112x112 k2048 3x3 s2 p1 d2 g32 NHWC,NCHW,NHWC bf16 weight_grad"


def rows(*cases):
    return [" ".join(line.split()) for line in str(Profile(ENVIRONMENT, cases)).splitlines()]


def test_a_case_with_its_kernels_and_transfers():
    assert rows(case(transfer_us=1500.0))[4:8] == [
        "conv a 100 us 2% 50.0 2.0e-07 2.00x ok",
        "pack_w_89abcdef 25.0 us 25%, copy",
        "conv_0123abcd 75.0 us 75%, tuned",
        "transfers 1.50 ms not in the median",
    ]


def test_unmeasured_is_a_dash_and_a_wrong_case_is_not_ranked():
    wrong = case("w", status="wrong", error=0.5, reason="one element is off")
    shown = rows(case(torch=None, kernels=(kernel("fill", None, "copy"),)), wrong, failed("f"))
    assert shown[4:] == [
        "conv a 100 us 2% 50.0 2.0e-07 - ok",
        "fill - -, copy",
        "conv w - - - 5.0e-01 - wrong",
        "one element is off",
        "conv f - - - - - failed",
        "the compiler crashed",
        "",
        "3 cases: 1 ok, 1 wrong, 1 failed.",
        "Tuned schedules: 1 of 1.",
    ]


def test_each_other_way_gets_a_column_and_a_geometric_mean():
    shown = rows(
        *(
            case(str(time), timings={"direct": timing(100.0), "stock": timing(time)})
            for time in (200.0, 800.0)
        )
    )
    assert shown[2].endswith("vs torch vs stock status")
    assert shown[-1] == "Speed against stock: 4.00x (geometric mean of 2 cases)."


def test_a_long_profile_ranks_by_count_times_median_and_hides_kernels():
    shown = rows(*(case(str(n)) for n in range(20)), case("often", ours=10.0, count=200))
    assert shown[shown.index("costliest count count x median share") + 2] == (
        "conv often 200 2.00 ms 50%"
    )
    assert not any("pack_w" in row for row in shown)


@pytest.mark.parametrize(("peak", "flagged"), [(200, False), (9, True)])
def test_a_kernel_above_its_roof_casts_doubt_on_the_ceilings(peak, flagged):
    launch = replace(kernel("conv", 100.0), roof=Roof(10**6, 1, peak, 30))
    assert ("1 kernel beat the roof" in rows(case(kernels=(launch,)))[-1]) == flagged


def test_an_empty_profile():
    assert rows()[-1] == "No cases."


def test_fits_80_columns_without_cutting_a_name():
    cases = [case(name=LONG_NAME), failed("f", "many words " * 30)]
    lines = [line.plain for line in profile_lines(Profile(ENVIRONMENT, cases), width=80)]
    assert max(map(len, lines)) <= 80
    assert lines[lines.index(LONG_NAME) + 1].index(" us") + 3 == lines[2].index("median") + 6


def test_a_pipe_gets_one_line_for_each_case(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    print_profile(Profile(ENVIRONMENT, [case(name=LONG_NAME * 2)]), kernels=False)
    output = capsys.readouterr().out
    assert f"{LONG_NAME * 2}  100 us" in output
    assert "pack_w" not in output


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_names_stay_text(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    hostile = case(name=HOSTILE_NAME, reason=HOSTILE_NAME, kernels=(kernel(HOSTILE_NAME, 1.0),))
    print_profile(Profile(ENVIRONMENT, [hostile]))
    output = capsys.readouterr().out
    assert output.count(r"[bold]x[/bold] :smile: \x1b[2J\x9b\u202e") == 3
    assert "\x1b[2J" not in output


@pytest.mark.parametrize(
    ("microseconds", "text"),
    [(0.5, "0.50 us"), (99.99, "100 us"), (999.7, "1.00 ms"), (12_345_678, "12.3 s"), (None, "-")],
)
def test_durations(microseconds, text):
    assert units.duration(microseconds) == text
