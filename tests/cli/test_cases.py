import json
import subprocess
import sys

import pytest

from stridewise.cli.app import main


@pytest.fixture
def cases(monkeypatch, capsys):
    """Runs the command, and returns its exit status, output and messages."""

    def cases(*words):
        monkeypatch.setattr("sys.argv", ["stridewise", "cases", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return cases


def test_json_has_the_documented_fields(cases):
    command = "convfp16 -n 2 -c 4 -H 8 -W 6 -k 6 -p 1 -u 2 -g 2 -I nhwc -F 2"
    status, out, _ = cases(*command.split(), "--json")
    assert status == 0
    assert json.loads(out) == {
        "op": "conv",
        "input_shape": [2, 4, 8, 6],
        "weight_shape": [6, 2, 3, 3],
        "output_shape": [2, 6, 4, 4],
        "stride": [2, 1],
        "padding": [1, 0],
        "dilation": [1, 1],
        "groups": 2,
        "transposed": False,
        "output_padding": [0, 0],
        "bias": False,
        "dtype": "float16",
        "input_layout": "NHWC",
        "weight_layout": "NCHW",
        "output_layout": "NCHW",
        "direction": "input_grad",
        "count": 1,
    }


def test_json_is_in_order_of_first_appearance(cases, tmp_path):
    (path := tmp_path / "shapes").write_text("ic1oc1iw8ow8kw4\nic1oc1iw8kw1\nic1oc1iw8ow8kw4")
    listed = map(json.loads, cases("--json", path)[1].splitlines())
    assert [(case["padding"], case["count"]) for case in listed] == [([[1, 2]], 2), ([0], 1)]


@pytest.mark.parametrize(
    ("content", "status", "listed", "message"),
    [
        ("conv -F 1\npool -n 1", 0, 1, "log:2: skipped 1 x pool"),
        ("conv -F 1\nconv -g 2", 1, 1, "log:2: groups (2) must divide in_channels (3)"),
        ("conv -g 2", 2, 0, "log:1: groups"),
        ("pool -n 1", 2, 0, "No usable cases"),
        ("", 2, 0, "found no MIOpenDriver command"),
    ],
)
def test_exit_status(cases, tmp_path, content, status, listed, message):
    (path := tmp_path / "log").write_text(content)
    result, out, err = cases(path, "--json")
    assert (result, len(out.splitlines())) == (status, listed)
    assert message in err


def test_a_mistyped_option_is_wrong_usage(cases):
    assert cases("conv", "-n", "1", "--jsno") == (2, "", "unknown flag '--jsno'\n")


def test_cases_are_chosen_as_for_a_run(cases):
    options = (
        "--filter",
        "^conv 100x.* dx|^conv 3x.* dw",
        "--batch",
        3,
        "--layouts",
        "NCHW,NHWC",
        "--json",
    )
    listed = map(json.loads, cases("conv", *options)[1].splitlines())
    assert [(c["direction"], c["input_shape"][0], c["input_layout"]) for c in listed] == [
        (direction, 3, layout)
        for direction in ("input_grad", "weight_grad")
        for layout in ("NCHW", "NHWC")
    ]


def test_names_stay_text(cases, tmp_path):
    path = tmp_path / "table"
    path.write_text("c,k,h,r,name,op\n1,2,8,3,[bold]a[/x]\x1b]0;title\x07,conv\n1,2,8,3,b,\x1b[2J")
    status, out, err = cases(path)
    assert status == 0
    assert "conv 1x1x8x8 k2 3x3 f32 NCHW fwd" in out
    assert r"[bold]a[/x]\x1b]0;title\x07" in out
    assert "\x1b" not in out + err


def test_the_compiler_is_not_imported():
    command = [sys.executable, "-X", "importtime", "-m", "stridewise", "cases", "-", "--json"]
    result = subprocess.run(command, input="conv -F 1", capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["count"] == 1
    assert "torch" in result.stderr
    assert "iree.compiler" not in result.stderr
