"""Runs Khronos's validator over the SPIR-V modules of a binary."""

import re
import shutil
import subprocess

VALIDATOR = shutil.which("spirv-val")


def modules_in(binary):
    """Each is a vector in a flatbuffer, and so follows its length in words."""
    for found in re.finditer(rb"(?s)(....)\x03\x02\x23\x07", binary):
        yield binary[found.end(1) :][: 4 * int.from_bytes(found[1], "little")]


def objections_to(kernel):
    modules = set(modules_in(kernel.artifact.binary))
    assert modules
    command = [VALIDATOR, "--target-env", "vulkan1.3", "-"]
    runs = (subprocess.run(command, input=each, capture_output=True) for each in modules)
    return [run.stderr.decode() for run in runs if run.returncode]
