import pytest
from support.checks import invoke

from stridewise import InvalidValueError
from stridewise.runtime_bench.workloads.reading import read_workload

SMALL = "ic4oc6ih8kh3"


def written(folder, **files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return [str(folder / next(iter(files)))]


def test_an_included_file_takes_the_options_and_leaves_its_own(tmp_path):
    (tmp_path / "sets").mkdir()
    written(tmp_path / "sets", inner="--batch=shapes --mb=5", shapes=f"# one\n{SMALL}")
    workload = read_workload(written(tmp_path, top=f"--dir=BWD_D --batch=sets/inner {SMALL}"))
    assert [(c.signature.input_shape[0], c.signature.direction) for c in workload.cases] == [
        (2, "input_grad"),
        (5, "input_grad"),
    ]
    assert [case.origin for case in workload.cases] == [
        f"{tmp_path}/sets/shapes:2",
        f"{tmp_path}/top:1",
    ]


def test_a_loop_is_an_error_of_its_line(tmp_path):
    workload = read_workload(written(tmp_path, a=f"{SMALL}\n--batch=b", b="--batch=./a"))
    assert len(workload.cases) == 1
    assert "b:1: --batch goes in a loop" in workload.errors[0]


@pytest.mark.parametrize(("depth", "each"), [(40, 1), (20, 3)])
def test_deep_or_wide_nesting_is_refused(tmp_path, depth, each):
    files = {f"f{n}": f"--batch=f{n + 1} " * each for n in range(depth)} | {f"f{depth}": SMALL}
    with pytest.raises(InvalidValueError, match="may nest 32 files deep"):
        read_workload(written(tmp_path, **files))


def test_match_sees_the_descriptor_in_full(read):
    workload = read(f"--match=.*oh6kh3ph0n.*Keep\n{SMALL}nKeep {SMALL}nDrop\nic4oc6ih8kh1nKeep")
    assert [(case.label, case.count) for case in workload.cases] == [("Keep", 1)]
    assert "not a regular expression" in read(f"--match=( {SMALL}").errors[0]


def test_strides_give_layouts_unless_they_leave_gaps(read, only):
    signature = only(f"--strides=256x1x32x4:36x1x12x4: {SMALL}")
    assert signature.name.endswith("NHWC/NHWC/NCHW fwd")
    assert read(f"--strides=512x1x64x8:: {SMALL}").lines == {"skipped": 1}


def test_a_list_goes_on_after_a_backslash(read):
    cases = read(f"--dt=f32, \\\n   bf16,\\\n f16 \\\n{SMALL}").cases
    assert [case.signature.to_json()["dtype"] for case in cases] == [
        "float32",
        "bfloat16",
        "float16",
    ]


def test_it_says_which_op_it_assumed_and_how_to_choose(tmp_path):
    (tmp_path / "deconv").mkdir()
    (plain,), (named,) = (written(at, shapes=SMALL) for at in (tmp_path, tmp_path / "deconv"))
    assumed, chosen = invoke("cases", plain), invoke("cases", plain, "--deconv")
    assert "read as convolutions; --deconv" in assumed.stderr and "convT" not in assumed.stdout
    assert "read as" not in chosen.stderr and "convT" in chosen.stdout
    assert "convT" in invoke("cases", named).stdout
    assert "convT" not in invoke("cases", named, "--conv").stdout


@pytest.mark.parametrize(
    "middle",
    [
        "convolution,jit:avx2,forward_training,fsrc:nhwc fwei:Ohwi8o fbia:x fdst:nChw8c",
        "cpu,convolution,jit:avx2,forward_training,src_f32::blocked:acdb:f0 "
        "wei_f32::blocked:Acdb8a:f0 bia_f32::blocked:a:f0 dst_f32::blocked:aBcd8b:f0",
    ],
)
def test_the_oldest_logs(only, middle):
    line = f"mkldnn_verbose,exec,{middle},alg:convolution_direct,mb1_g1ic4oc6_ih8oh6kh3,0.2"
    assert only(line).name == "conv 1x4x8x8 k6 3x3 bias f32 NHWC/NHWC/NCHW fwd"
