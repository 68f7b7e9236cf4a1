import pytest

from stridewise import ConvSignature

FLAGS = "-n 2 -c 4 -H 8 -W 6 -k 6"
PLAIN = f"conv {FLAGS} -F 1"
SIGNATURE = ConvSignature((2, 4, 8, 6), (6, 4, 3, 3))


def directions(workload):
    return [case.signature.direction for case in workload.cases]


def test_defaults_are_miopens(only):
    assert only("conv -F 1") == ConvSignature((100, 3, 32, 32), (32, 3, 3, 3))


def test_each_short_flag_reaches_its_axis(only):
    command = (
        "convbfp16 -_ 3 -n 2 -c 4 -k 6 -! 7 -H 8 -W 9 -@ 1 -y 2 -x 3 -# 2 -u 3 -v 4 -$ 0 -p 1 -q 2 "
        "-^ 3 -l 2 -j 1 -% 1 -Y 2 -X 3 -g 2 -m trans -b 1 -F 4 -I NDHWC -& 1 -~ 1 -S Solver -M 0"
    )
    assert only(command) == ConvSignature(
        (2, 4, 7, 8, 9),
        (4, 3, 1, 2, 3),
        stride=(2, 3, 4),
        padding=(0, 1, 2),
        dilation=(3, 2, 1),
        output_padding=(1, 2, 3),
        groups=2,
        transposed=True,
        bias=True,
        dtype="bfloat16",
        input_layout="NDHWC",
        direction="weight_grad",
    )


@pytest.mark.parametrize(
    "line",
    [
        f"{FLAGS} -F 1",
        f"{FLAGS} -m conv -F 1",
        f"conv -n 9 {FLAGS} -F 1.",
        f"{PLAIN} -g 0 --conv_stride_d 0 --dilation_d 0 -Y 1 -U fp32",
        f"./bin/MIOpenDriver {PLAIN} 2>&1 | tee out.log",
        f"MIOpenDriver.exe {PLAIN} # a note; conv -n 1",
        f"cd build && ./MIOpenDriver {PLAIN}; echo done",
        f'"{PLAIN}",',
        f"{PLAIN} -I 'nchw' -d \"my data.bin\"",
        f"CONV {FLAGS} --FORW 1.0 -m CONV",
        f"conv \\\n  {FLAGS} \\ \r\n  -F 1",
        f"[12:00:01.5] MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {PLAIN} -t 1",
        f"2024-05-01 12:00:01 \x1b[32m{PLAIN}\x1b[0m",
        f"miopenConvolutionForward: ./bin/MIOpenDriver conv {FLAGS}",
        f"--device 0 --iter 2 {PLAIN}",
        f"{PLAIN} -f GNC01 -I NGC01 -O NGC01",
    ],
)
def test_ways_to_write_one_command(only, line):
    assert only(line) == SIGNATURE


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("", ["forward", "input_grad", "weight_grad"]),
        ("-F 0", ["forward", "input_grad", "weight_grad"]),
        ("-F 7", ["forward", "input_grad", "weight_grad"]),
        ("-F 5", ["forward", "weight_grad"]),
        ("-F 6", ["input_grad", "weight_grad"]),
    ],
)
def test_forw_is_a_bit_mask(read, mask, expected):
    assert directions(read(f"conv {FLAGS} {mask}")) == expected


def test_an_old_logs_prefix_gives_the_direction_unless_forw_does(read):
    log = (
        "miopenConvolutionBackwardData: MIOpenDriver conv -n 1\n"
        "miopenFindConvolutionBackwardWeightsAlgorithm: MIOpenDriver conv -n 1\n"
        "miopenConvolutionBackwardData: MIOpenDriver conv -n 1 -F 1\n"
    )
    assert directions(read(log)) == ["input_grad", "weight_grad", "forward"]


def test_a_logged_transposed_k_is_per_group(read, only):
    command = f"MIOpenDriver {PLAIN} -m trans -g 2"
    logged = read(f"MIOpen: Command [LogCmdConvolution] {command}")
    assert (only(command).out_channels, logged.cases[0].signature.out_channels) == (6, 12)
    assert "per group" in logged.warnings[0]


@pytest.mark.parametrize(
    ("flags", "padding"),
    [
        ("-z same", (1, 1)),
        ("-z same -u 2 -v 4 -x 5", (0, 1)),
        ("-z valid -p 2", (0, 0)),
        ("-z same -l 2 -p 3", (3, 0)),
        ("-z same -m trans", (0, 0)),
    ],
)
def test_pad_mode(only, flags, padding):
    assert only(f"{PLAIN} {flags}").padding == padding


def test_rocmlir_channels_last(only):
    signature = only(f"{PLAIN} -g 2 -I N01GC -f GN01C")
    assert (signature.input_layout, signature.weight_layout) == ("NHWC", "NHWC")


def test_surprising_readings_are_warned_about(read):
    workload = read(f"{PLAIN} -batchsize 4 -n 2.5")
    signature = workload.cases[0].signature
    assert (signature.bias, signature.input_shape[0]) == (True, 2)
    assert ["--bias" in workload.warnings[0], "read as 2" in workload.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{PLAIN} -g 3", "groups (3) must divide in_channels (4)"),
        (f"{PLAIN} -t", "-t (--time) needs a value"),
        ("conv -n -c 3", "-n (--batchsize) needs a value"),
        (f"{PLAIN} -Q 1", "unknown flag '-Q'"),
        (f"{PLAIN} --batchsiz 1", "did you mean --batchsize"),
        (f"{PLAIN} --batchsize=1", "in place of the ="),
        (f"{PLAIN} -n many", "must be an integer"),
        (f"{PLAIN} -u 0", "at least 1"),
        (f"{PLAIN} -F 8", "must be 0 to 7"),
        (f"{PLAIN} -y 9", "output would be empty"),
        (f"{PLAIN} -I NDHWC", "needs --spatial_dim 3"),
        (f"{PLAIN} -I NHWX", "not a layout"),
        (f"{PLAIN} -_ 1", "must be 2 or 3"),
        (f"{PLAIN} -m trans -Y 1", "below the stride"),
        (f"{PLAIN} -n 999999999999", "too large"),
        (f"{PLAIN} -n {'9' * 5000}", "12 digits"),
        ("MIOpenDriver convfp61 -n 1", "unknown base argument 'convfp61'"),
        ("2 -c 4 -H 8 -W 6 -m conv -g 1", "cut off"),
    ],
)
def test_a_broken_line_is_named_and_the_rest_are_read(read, line, cause):
    workload = read(f"# title\n{line}\n{PLAIN}")
    (error,) = workload.errors
    assert error.startswith("f:2: ")
    assert cause in error
    assert [(case.signature, case.origin) for case in workload.cases] == [(SIGNATURE, "f:3")]


@pytest.mark.parametrize(
    ("line", "op"),
    [
        ("MIOpenDriver poolfp16 -n 1", "poolfp16"),
        ("convint8 -n 1 -F 2", "convint8"),
        (f"{PLAIN} -Z 1 -L 4", "conv"),
        (f"{PLAIN} -R fp8", "conv"),
        (f"{PLAIN} -g 2 -I GNC01", "conv"),
        (f"[SKIP] {PLAIN}", "conv"),
        ('aten::relu "[[2, 2]]"', "aten::relu"),
    ],
)
def test_what_is_not_implemented_is_counted(read, line, op):
    workload = read(f"{line}\n{line}")
    assert [(skip.op, skip.count, skip.origin) for skip in workload.skipped] == [(op, 2, "f:1")]
    assert (workload.cases, workload.errors) == ([], [])


def test_other_output_is_passed_over(read):
    log = (
        "-- Configuring done\n- item\n-----\nBuilding MIOpenDriver now\ncat -n log\nconv is slow\n"
    )
    assert read(log).lines == {"other": 6}


def test_equal_cases_merge(read):
    workload = read(f"conv {FLAGS}\n" + f"{PLAIN} -t 1\n" * 4)
    assert [case.count for case in workload.cases] == [5, 1, 1]
    assert workload.lines == {"case": 1, "duplicate": 4}
