"""Resolves `cpu` and `cpu:<name>` by asking LLVM what the processor has."""

import functools
import re
import subprocess
from pathlib import Path

import torch
from iree.compiler.tools.binaries import find_tool

from stridewise.core.targets import CpuTarget, host_architecture
from stridewise.errors import InvalidValueError
from stridewise.machine import cpu_name

# A processor that is known only by name is assumed to be a modest server.
_ASSUMED_L2_BYTES = 512 * 1024
_ASSUMED_CORES = 8

_DEVICE = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")
_ARCHITECTURES = ("x86_64", "aarch64")


def cpu_target(name: str | None) -> CpuTarget:
    """Return the target for an LLVM CPU name, or for the host if there is no name.

    The host's processor, even when it is named, gets this machine's L2 size and thread count.
    """
    host = _describe("host", host_architecture())
    here = _host_l2_bytes(), torch.get_num_threads(), cpu_name()
    if host and name in (None, "host"):
        return CpuTarget(*host, *here)
    for architecture in sorted(_ARCHITECTURES, key=lambda a: a != host_architecture()):
        if found := _describe(name or "generic", architecture):
            if host and found[:2] == host[:2]:
                # A virtual machine may hide features, and another of the name may lack ours.
                shared = tuple(feature for feature in found[2] if feature in host[2])
                return CpuTarget(found[0], architecture, shared, *here)
            return CpuTarget(*found, _ASSUMED_L2_BYTES, _ASSUMED_CORES)
    raise InvalidValueError(
        f"LLVM knows no CPU named {name!r}: try x86-64-v3, skylake-avx512, znver4 or neoverse-n1"
    )


def cpu_flags(target: CpuTarget) -> list[str]:
    """Return the iree-compile flags that select the target's processor and its features."""
    features = ",".join(f"+{name}" for name in target.features)
    return [
        *_naming(target.cpu, target.architecture),
        f"--iree-llvmcpu-target-cpu-features={features}",
    ]


def _naming(cpu: str, architecture: str) -> list[str]:
    triple = f"--iree-llvmcpu-target-triple={architecture}-unknown-unknown-eabi-elf"
    return [*_DEVICE, triple, f"--iree-llvmcpu-target-cpu={cpu}"]


@functools.cache
def _describe(cpu: str, architecture: str) -> tuple[str, str, tuple[str, ...]] | None:
    """Return LLVM's name, the architecture and the features of a CPU, or None if it is unknown."""
    flags = [*_naming(cpu, architecture), "--compile-to=preprocessing"]
    command = [find_tool("iree-compile"), "-", *flags]
    done = subprocess.run(command, input="module {}", capture_output=True, text=True)
    found = re.search(r'cpu = "([^"]*)", cpu_features = "([^"]*)"', done.stdout)
    if not found or re.search("Unknown CPU|not a recognized processor", done.stderr):
        return None
    # A later entry overrides an earlier one.
    enabled = {entry[1:]: entry[0] == "+" for entry in found[2].split(",") if entry}
    return found[1], architecture, tuple(sorted(name for name, on in enabled.items() if on))


def _host_l2_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        return _ASSUMED_L2_BYTES
