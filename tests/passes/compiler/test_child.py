import re
import tempfile
from pathlib import Path

import pytest

import stridewise as sw
from stridewise.passes.compiler import child


@pytest.mark.parametrize(
    ("script", "message"),
    [("kill -SEGV $$", "crashed"), ("exec sleep 60", "timed out"), ("exit 1", "failed")],
)
def test_a_failure_leaves_the_ir_and_a_command(tmp_path, monkeypatch, script, message):
    compiler = tmp_path / "compiler"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    monkeypatch.setattr(child, "compiler_path", lambda: str(compiler))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("STRIDEWISE_COMPILE_TIMEOUT", "2")
    with pytest.raises(sw.CompileError, match=message) as raised:
        child.run_compiler(b"module {}", ["--some-flag"])
    command = Path(re.search(r"sh (\S+)$", str(raised.value))[1])
    assert "--some-flag" in command.read_text()
    assert command.with_name("input.mlirbc").read_bytes() == b"module {}"


@pytest.mark.parametrize("target", ["tpu", "cpu:abacus"])
def test_an_unknown_target_is_named(target):
    with pytest.raises(sw.InvalidValueError, match=target.split(":")[-1]):
        sw.compile(sw.ConvSignature((1, 1, 4), (1, 1, 1)), target=target)
