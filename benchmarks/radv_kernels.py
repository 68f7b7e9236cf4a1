"""Compiles the f16 suite for AMD's Vulkan targets, and checks the code that RADV makes of it.

It needs no GPU. For RDNA3 it needs Mesa 25, whose manifest `VK_ICD_FILENAMES` can name.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import torch
from cases import suite

import stridewise as sw
from stridewise.core.artifact import REGISTERS, SPILL_BYTES, Manifest
from stridewise.passes.compiler.parallel import CompileTask, compile_all
from stridewise.passes.targets.registry import resolve_target
from stridewise.passes.targets.vulkan.radv import FAMILIES, radv_manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=FAMILIES, default="rdna3")
    parser.add_argument("--filter", default="", help="a regular expression for the f32 names")
    parser.add_argument("--jobs", type=int, help="cases to compile at once")
    arguments = parser.parse_args()

    if not radv_manifest():
        parser.error("no RADV was found: Debian's mesa-vulkan-drivers has it")
    cases = [replace(each, dtype=torch.float16) for each in suite(pattern=arguments.filter)]
    if not cases:
        parser.error(f"no case matches {arguments.filter!r}")
    target, faults, failed = resolve_target(f"vulkan:{arguments.arch}"), [], 0
    print("| Case | Kernels | Most registers | Spilled bytes | v_wmma |\n" + "| --- " * 5 + "|")
    for case, result in zip(
        cases, compile_all([CompileTask(c, target) for c in cases], arguments.jobs)
    ):
        if isinstance(result, sw.StridewiseError):
            found = [str(result)]
        else:
            needs_wmma = case.groups == 1 and arguments.arch == "rdna3"
            found = list(faults_of(result.manifest, needs_wmma))
            print(f"| {case.name} | {' | '.join(map(str, figures(result.manifest)))} |", flush=True)
        faults += [f"{case.name}: {fault}" for fault in found]
        failed += bool(found)
    print("", *faults, f"{len(cases) - failed} of {len(cases)} cases pass", sep="\n")
    raise SystemExit(bool(failed))


def figures(manifest: Manifest) -> tuple[int, int, int, int]:
    kernels = [dispatch.resources for dispatch in manifest.dispatches if dispatch.resources]
    registers = max((each.get(REGISTERS, 0) for each in kernels), default=0)
    spilled = sum(each.get(SPILL_BYTES, 0) for each in kernels)
    return len(kernels), registers, spilled, count_wmma(manifest)


def count_wmma(manifest: Manifest) -> int:
    return sum((listing.assembly or "").count("v_wmma") for listing in manifest.listings.values())


def faults_of(manifest: Manifest, needs_wmma: bool) -> Iterator[str]:
    kernels = [dispatch for dispatch in manifest.dispatches if dispatch.resources]
    if not kernels:
        yield "no kernel has a static report"
    for kernel in kernels:
        if SPILL_BYTES not in kernel.resources:
            yield f"RADV does not compile {kernel.name}"
        elif spilled := kernel.resources[SPILL_BYTES]:
            yield f"{kernel.name} spills {spilled} bytes under {kernel.schedule}"
    if needs_wmma and not count_wmma(manifest):
        yield "it has no v_wmma"


if __name__ == "__main__":
    main()
