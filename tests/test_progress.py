import io
import sys

import pytest

from stridewise import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, steps):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with progress.counting("Compiling kernels", steps) as advance:
        for _ in range(steps):
            advance()
    return stream.getvalue()


def test_a_long_compile_shows_a_bar_on_a_terminal(monkeypatch):
    text = shown(monkeypatch, Terminal(), 20)
    assert "Compiling kernels" in text and "20/20" in text


@pytest.mark.parametrize(("stream", "steps"), [(io.StringIO, 20), (Terminal, 2)])
def test_a_log_and_a_short_compile_get_none(monkeypatch, stream, steps):
    assert shown(monkeypatch, stream(), steps) == ""


def test_a_command_with_a_bar_of_its_own_gets_the_text(monkeypatch):
    heard = []
    monkeypatch.setattr(progress, "listeners", [heard.append])
    assert shown(monkeypatch, Terminal(), 9) == ""
    assert heard[-1] == "Compiling kernels: 9 of 9"
