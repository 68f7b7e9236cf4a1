"""Asks RADV, Mesa's driver for AMD's GPUs, for each kernel's code and resource use.

It can pose as a GPU that is not there. The binary itself keeps the SPIR-V.
"""

import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stridewise.core.artifact import REGISTERS, SPILL_BYTES
from stridewise.core.targets import GpuTarget
from stridewise.passes.targets.base import Code

FAMILIES = {"rdna2": "navi21", "rdna3": "navi31"}
# The Vulkan loader takes its drivers' manifests from the first of these that is set.
_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")
_FOLDERS = ("/etc/vulkan/icd.d", "/usr/local/share/vulkan/icd.d", "/usr/share/vulkan/icd.d")
_CHILD = Path(__file__).with_name("radv_child.py")
_REGISTER_BYTES, _TIMEOUT_SECONDS = 4, 120


def radv_manifest() -> Path | None:
    """Return the manifest of the RADV that the Vulkan loader would take, if there is one."""
    return next((path for path in _manifests() if path.is_file()), None)


def _manifests() -> Iterator[Path]:
    chosen = next(filter(None, map(os.environ.get, _VARIABLES)), None)
    names = f"radeon_icd.{sysconfig.get_platform().rpartition('-')[2]}.json", "radeon_icd.json"
    for place in map(Path, chosen.split(os.pathsep) if chosen else _FOLDERS):
        yield from [place] if place.name in names else (place / name for name in names)


def radv_identity(target: GpuTarget) -> str | None:
    """Identify the RADV that reports on `target`. Its manifest holds its version of Vulkan."""
    if target.arch not in FAMILIES or not (manifest := radv_manifest()):
        return None
    return f"{manifest} {manifest.stat().st_mtime_ns} {manifest.read_text()}"


def compile_with_radv(module: Path, entry: str, target: GpuTarget) -> Code | None:
    """Return a kernel's machine code and resource use, or None if no RADV here can compile it."""
    if not ((family := FAMILIES.get(target.arch)) and (manifest := radv_manifest())):
        return None
    # A user's own settings, such as another compiler, would change the figures.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RADV_", "ACO_"))}
    environment |= dict.fromkeys(_VARIABLES, str(manifest))
    environment |= {"RADV_FORCE_FAMILY": family, "MESA_SHADER_CACHE_DISABLE": "true"}
    # The driver aborts on a family or an instruction that it does not know, so it gets a process.
    words = family, str(target.subgroup_size), str(module), entry
    command = [sys.executable, "-I", "-S", str(_CHILD), *words]
    with suppress(subprocess.SubprocessError, OSError, ValueError, KeyError):
        done = subprocess.run(
            command, env=environment, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS
        )
        report = json.loads(done.stdout)
        statistics = report["statistics"]
        # Scalar registers spill into vector ones, not into memory.
        spilled = _REGISTER_BYTES * statistics["Spilled VGPRs"]
        return Code(report["assembly"], {REGISTERS: statistics["VGPRs"], SPILL_BYTES: spilled})
    return None
