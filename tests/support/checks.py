import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import stridewise as sw
from stridewise.cli.app import app
from stridewise.passes.compiler.driver import build
from stridewise.passes.transforms.base import Compilation
from stridewise.runtime_bench.measure.profiling import check

DEVICES = ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan), "cuda-sim"]


def assert_matches_float64(signature, kernel=None, **settings):
    kernel = kernel or sw.compile(signature, **settings)
    verdict = check(kernel, signature, signature.sample_args())
    assert verdict.fault is None, (signature, [d.schedule for d in kernel.dispatches])
    return kernel


def compile_with(signature, target, schedule_for):
    """Compile with `schedule_for(problem)` in place of the heuristics."""
    compilation = Compilation(target, tuned=lambda generator, problem: schedule_for(problem))
    return sw.Kernel(build(sw.export(signature), compilation))


def run_python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run_without_compiler(*words, cache=None):
    return run_python(
        "import sys; sys.modules.update({'iree.compiler': None, 'textual': None})\n"
        f"sys.argv[1:] = {list(map(str, words))}\n"
        "from stridewise.cli.app import main; main()",
        env=os.environ | ({"STRIDEWISE_CACHE_DIR": str(cache)} if cache else {}),
    )


def invoke(*words, input=None):
    """The command in this process, which saves the seconds of importing torch again."""
    return CliRunner().invoke(app, list(map(str, words)), input, catch_exceptions=False)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)
