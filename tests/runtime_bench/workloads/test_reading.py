import gzip
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stridewise import InvalidValueError
from stridewise.runtime_bench.workloads import limits, lines
from stridewise.runtime_bench.workloads.reading import read_workload

COMMAND = "conv -n 2 -c 4 -F 1"
REAL_FILES = Path(__file__).parents[4] / "shared" / "workloads"


@pytest.mark.parametrize(
    "words",
    [
        [COMMAND],
        COMMAND.split(),
        COMMAND.split()[1:],
        [f"./bin/MIOpenDriver {COMMAND}"],
        ["MIOpenDriver", COMMAND],
        ["conv -n 2 \\\n -c 4", "-F", "1"],
        [f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {COMMAND}"],
    ],
)
def test_a_command_as_words(only, words):
    assert [case.signature for case in read_workload(words).cases] == [only(COMMAND)]


def test_a_file_and_standard_input(tmp_path, monkeypatch):
    path = tmp_path / "my layers -v2.csv"
    path.write_text(COMMAND)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(COMMAND.encode("utf-16"))))
    assert read_workload([str(path)]).cases[0].origin == f"{path}:1"
    assert read_workload(["-"]).cases[0].origin == "<stdin>:1"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([""], "no workload"),
        (["absent.txt"], "cannot read absent.txt: No such file"),
        (["."], "cannot read .: Is a directory"),
        (["a.txt", "b.txt"], "expected one workload"),
        (["a.txt", "--jsno"], "unknown flag '--jsno'"),
        (["--jsno", "a.txt"], "unknown flag '--jsno'"),
        ([COMMAND, "--taget", "cpu"], "unknown flag '--taget'"),
        (["--taget", "cpu", f"MIOpenDriver {COMMAND}"], "unknown flag '--taget'"),
        (["cnov", "-n", "1"], "unknown base argument 'cnov'"),
        (["MIOpenDriver"], "no base argument"),
        ([f"{COMMAND} -g 3"], r"^groups \(3\) must divide"),
    ],
)
def test_bad_words_raise(words, cause):
    with pytest.raises(InvalidValueError, match=cause):
        read_workload(words)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_endings(read, encoding, ending):
    text = ending.join(["c,k,h,r,name", "", "1,2,8,3,caf\u00e9", ""])
    (case,) = read(text.encode(encoding)).cases
    assert (case.label, case.origin) == ("caf\u00e9", "f:3")


@pytest.mark.parametrize("short", range(8))
def test_a_buffer_may_end_anywhere(short):
    first = "a" * (2 * limits.MAX_LINE_LENGTH - short)
    stream = io.BytesIO(f"{first}\r\n\r\n\u00e9\r\r\nb\rc".encode())
    with lines.decoded(stream, "f") as text:
        found = list(lines.numbered_lines(text))
    assert found == list(enumerate([first, "", "\u00e9", "b", "c"], 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_title_in_another_script_hides_no_encoding(read, encoding):
    assert len(read("\u6a21\u578b \u5c42\nc,k,h,r\n1,2,8,3\n".encode(encoding)).cases) == 1


def test_a_windows_byte_in_utf8_spoils_neither(read):
    (case,) = read("c,k,h,r,name\n1,2,8,3,\u00e9".encode() + b"\xe8\n").cases
    assert case.label == "\u00e9\u00e8"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (bytes(100), "not a text file"),
        (gzip.compress(b"conv", mtime=0)[:-6], "damaged gzip"),
        (b"PK\3\4", "as CSV"),
    ],
)
def test_what_is_not_text_is_refused(read, content, cause):
    with pytest.raises(InvalidValueError, match=cause):
        read(content)


def test_a_long_line_is_an_error_of_its_own(read):
    workload = read(f"{'x' * 3_000_000}\n{COMMAND}")
    assert workload.errors == ["f:1: the line is longer than the limit of 65,536 characters"]
    assert workload.cases[0].origin == "f:2"


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("MAX_FILE_BYTES", "larger than"), ("MAX_CASES", "distinct"), ("MAX_ERRORS", "unreadable")],
)
def test_limits(read, monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(InvalidValueError, match=cause):
        read("conv -n 1\nconv -n\nconv -n")


SEEDS = [
    "MIOpen: Command [LogCmdConvolution] MIOpenDriver conv -n 2 -c 4 -k 4 -g 2 -u 2 -m trans -Y 1",
    "conv -_ 3 -I NDHWC -f GNC012 -z same -F 3 -U fp32; [SKIP] pool -n 1",
    '--deconv --dir=FWD_B --dt=f16 --mb=2 --wtag=abxc g2ic4oc4_ih8oh16kh3sh2ph1dh0n"a*2"',
    "onednn_verbose,exec,cpu,convolution,ref,backward_data,src:f32::blocked:aBc8b "
    "wei:f32::blocked:abcd dst:f32::blocked:acb,,,g2ic4oc4iw8kw3,1",
    'op,c,k,h,d,kernel,pad,stride,g,bias,dtype,count\nconv,4,4.0,8,,3x3,same,"(1, 2)",2,1,f16,2',
    "op;c;k;w;s;pad;layout;direction\nconv1d;1 024;4,0;8;3;0,0;NWC;all",
]
PIECES = st.sampled_from([*"\"'\\,;\t\n #-*=x.01\u00b2\u0130\0", "", "-1", "9" * 20, "1e9", "conv"])


@st.composite
def damaged(draw):
    text = draw(st.sampled_from(SEEDS))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(PIECES) + text[start + draw(st.integers(0, 3)) :]
    return text


@pytest.mark.parametrize("seed", SEEDS)
def test_the_seeds_of_the_fuzzing_are_sound(read, seed):
    workload = read(seed)
    assert workload.cases
    assert workload.errors == []


@settings(max_examples=600)
@given(damaged() | damaged() | st.text() | st.binary())
def test_any_content_is_read_or_refused_with_a_message(read, content):
    try:
        workload = read(content)
    except InvalidValueError as error:
        assert str(error).startswith("f")
    else:
        assert all(error.startswith("f:") for error in workload.errors)
        assert all(case.count > 0 and case.signature.name for case in workload.cases)
        assert bool(workload.errors) == bool(workload.lines["error"])


@settings(max_examples=200)
@given(damaged(), st.booleans())
def test_any_words_are_read_or_refused_with_a_message(text, split):
    try:
        workload = read_workload(["conv", *text.split()] if split else [text])
    except InvalidValueError as error:
        assert str(error)
    else:
        assert workload.cases or workload.skipped


@pytest.mark.parametrize(
    ("name", "cases", "skipped", "bad_lines", "other"),
    [
        ("benchdnn_conv_shapes_basic.txt", 54, 0, [], 17),
        ("benchdnn_resnet_50_v1_5.txt", 23, 0, [], 30),
        ("boo_sample_commands.txt", 14, 5, [], 11),
        ("miopen_mobilenet_fp32_bs4.txt", 20, 0, [], 0),
        ("mituna_all.txt", 985, 46, [762, 763, 1341], 36),
        ("mituna_resnext101_pytorch_log.txt", 56, 0, [], 0),
        ("onednn_verbose_torch.log", 12, 31, [], 7),
        ("scalesim_resnet18.csv", 12, 0, [], 1),
    ],
)
def test_every_line_of_a_real_file_is_accounted_for(read, name, cases, skipped, bad_lines, other):
    if not (REAL_FILES / name).exists():
        pytest.skip("the real workloads are not beside the checkout")
    content = (REAL_FILES / name).read_bytes()
    workload = read(content)
    assert len(workload.cases) == cases
    assert sum(skip.count for skip in workload.skipped) == skipped
    assert [int(error.split(":")[1]) for error in workload.errors] == bad_lines
    assert workload.lines["other"] == other
    assert workload.lines.total() == len(content.splitlines())


@pytest.mark.parametrize(
    "line", ['{"input_shape": [1, 4, 8, 8], "weight_shape": [4, 4, 3, 3]}', '{"op": "conv"}']
)
def test_a_json_line_that_lacks_a_field_is_an_error(read, line):
    assert len(read(f"conv -n 1\n{line}\n").errors) == 1
