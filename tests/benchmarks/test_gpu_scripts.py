import subprocess
import sys
from pathlib import Path

import pytest

from stridewise.passes.targets.cuda.ptxas import ptxas_path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
RIVAL = Path(__file__).parents[1] / "support" / "sketch.py"
SKETCH = Path(__file__).parents[3] / "shared" / "hopper"


def run_script(name, *words):
    command = [sys.executable, BENCHMARKS / name, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.skipif(not ptxas_path(), reason="no ptxas")
def test_a_sample_of_the_suite_passes_the_static_checks():
    sample = "4x128x28x28 k128 .*NHWC fwd"
    targets = "cuda:sm_90,rocm:gfx942"
    done = run_script("gpu_compile.py", "--filter", sample, "--targets", targets, "--jobs", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| cuda:sm_90 | 3 | 0 |" in done.stdout
    assert "| rocm:gfx942 | 3 | 0 |" in done.stdout


@pytest.mark.skipif(not ptxas_path(), reason="no ptxas")
def test_a_sample_of_the_tensor_core_kernels_wastes_nothing():
    rival = ["--rival", RIVAL] if SKETCH.exists() else []
    done = run_script("cuda_kernels.py", "--filter", "k35 .* fwd", *rival)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 of 1 cases pass" in done.stdout
