"""No command replaces its own input, or a file of another kind than it writes."""

import pytest
import torch
from support.checks import invoke

import stridewise as sw

SOURCE = """import torch
def build():
    model = torch.nn.Sequential()
    model.add_module("tête", torch.nn.Softmax(1))
    return model, (torch.randn(4, 4),)
"""


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "model.py").write_text(SOURCE, "utf-8")
    return path


@pytest.mark.parametrize(
    "words",
    [
        "compile {0}:build --output {0}",
        "compile conv --output {0}",
        "probe --output {0}",
        "run {0}:build --output {0} --overwrite",
        "tune conv --output {0}",
        "cache export {0}",
    ],
)
def test_a_users_file_is_kept(model, words):
    assert invoke(*words.format(model).split()).exit_code == 2
    assert model.read_text("utf-8") == SOURCE


@pytest.mark.parametrize("suffix", [".swb", ".vmfb"])
def test_a_file_of_the_same_kind_is_replaced_unless_it_is_the_input(model, suffix):
    output = model.with_suffix(suffix)
    for _ in range(2):
        result = invoke("compile", f"{model}:build", "--output", output)
        assert result.exit_code == 0
    assert "tête" in result.stdout
    (link := output.with_stem("link")).symlink_to(output)
    assert "own input" in invoke("compile", output, "--strip", "--output", link).stderr


def test_a_dump_is_not_written_over_the_ir_that_is_being_compiled(tmp_path):
    (path := tmp_path / "0-input.mlir").write_text("edited")
    assert "own input" in invoke("compile", path, "--dump", tmp_path).stderr


def test_saving_keeps_a_checkpoint(tmp_path):
    kernel = sw.compile(torch.nn.ReLU(), (torch.ones(4),))
    torch.save({"step": 3}, path := tmp_path / "model.pt")
    for saved in kernel, sw.profile(kernel):
        with pytest.raises(sw.InvalidValueError, match="not replaced"):
            saved.save(path)
    assert torch.load(path) == {"step": 3}
