"""Runs NVIDIA's assembler to learn each kernel's resource use. The binary itself keeps the PTX."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from stridewise.core.artifact import REGISTERS, SERIALIZED_WGMMA, SHARED_MEMORY_BYTES, SPILL_BYTES
from stridewise.errors import CompileError

# NVIDIA's and Triton's wheels put ptxas in these folders.
_IN_WHEELS = ("nvidia/cu13/bin", "nvidia/cuda_nvcc/bin", "triton/backends/nvidia/bin")
_TOO_OLD = re.compile(r"Unsupported \.version|not defined for option 'gpu-name'")
_SERIALIZED = re.compile(r"(?:instructions are serialized|wait is injected).*? function '(\w+)'")


@functools.cache
def ptxas_path() -> str | None:
    """Return the first ptxas on PATH, in the CUDA toolkit or in an installed wheel, if any."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    packages = Path(sysconfig.get_path("platlib"))
    folders = [*os.get_exec_path(), toolkit, *(packages / folder for folder in _IN_WHEELS)]
    return shutil.which("ptxas", path=os.pathsep.join(map(str, folders)))


def assemble(ptx: Path, arch: str) -> dict[str, dict[str, int]]:
    """Return each entry point's resource use, or nothing without a ptxas that knows `arch`."""
    if not (tool := ptxas_path()):
        return {}
    command = [tool, "-v", f"-arch={arch}", str(ptx), "-o", str(ptx.with_suffix(".cubin"))]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode and _TOO_OLD.search(done.stderr):
        return {}
    if done.returncode:
        # The driver would reject it in the same way, but only on the machine with the GPU.
        reason = done.stderr.strip().partition("\n")[0]
        raise CompileError(f"ptxas rejects the code for {arch}: {reason}")
    return read_report(done.stderr)


def read_report(report: str) -> dict[str, dict[str, int]]:
    """Parse the output of `ptxas -v` into each entry point's resource use."""
    patterns = {
        REGISTERS: r"Used (\d+) registers",
        SPILL_BYTES: r"(\d+) bytes spill stores",
        SHARED_MEMORY_BYTES: r"(\d+) bytes smem",
    }
    resources = {
        part.partition("'")[0]: {
            key: int(found[1])
            for key, pattern in patterns.items()
            if (found := re.search(pattern, part))
        }
        for part in report.split("Compiling entry function '")[1:]
    }
    for name in _SERIALIZED.findall(report):
        resources[name][SERIALIZED_WGMMA] = 1
    return resources
