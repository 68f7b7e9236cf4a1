"""Compiles the suite for GPUs that need not be here, and checks the static report of each case."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
from cases import dense_channels_last, suite

import stridewise as sw
from stridewise.core.artifact import MATRIX_INSTRUCTIONS, REGISTERS, SPILL_BYTES, Manifest
from stridewise.core.targets import GpuTarget
from stridewise.passes.compiler.parallel import CompileTask, compile_all
from stridewise.passes.signatures.tensors import dtype_name
from stridewise.runtime_bench.devices.registry import find_target

TARGETS = "cuda:sm_80,cuda:sm_90,rocm:gfx942,vulkan,metal"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", default=TARGETS, help="with commas")
    parser.add_argument("--filter", default="", help="a regular expression for the f32 names")
    parser.add_argument("--all-halves", action="store_true", help="every case in f16 and bf16 too")
    parser.add_argument("--jobs", type=int, help="cases to compile at once")
    arguments = parser.parse_args()

    signatures = suite(pattern=arguments.filter)
    if not signatures:
        parser.error(f"no case matches {arguments.filter!r}")
    print("| Target | Cases | Faulty | Most registers | Seconds |\n" + "| --- " * 5 + "|")
    faults = []
    for target in map(find_target, arguments.targets.split(",")):
        if not isinstance(target, GpuTarget):
            parser.error(f"{target.name} is not a GPU")
        cases = with_halves(signatures, target, arguments.all_halves)
        faults += check_target(cases, target, arguments.jobs)
    print("", *faults, sep="\n")
    raise SystemExit(bool(faults))


def with_halves(
    signatures: list[sw.ConvSignature], target: GpuTarget, every: bool
) -> list[sw.ConvSignature]:
    """Adds the half-precision cases that must use matrix units, or else all of them."""
    halves = [
        replace(signature, dtype=dtype)
        for dtype in (torch.float16, torch.bfloat16)
        for signature in signatures
    ]
    return [*signatures, *(half for half in halves if every or needs_matrix_units(half, target))]


def needs_matrix_units(signature: sw.ConvSignature, target: GpuTarget) -> bool:
    return dense_channels_last(signature) and dtype_name(signature.dtype) in target.matrix_types


def check_target(cases: list[sw.ConvSignature], target: GpuTarget, jobs: int | None) -> list[str]:
    started, faults, registers = time.monotonic(), [], []
    for signature, result in zip(cases, compile_all([CompileTask(c, target) for c in cases], jobs)):
        if isinstance(result, sw.StridewiseError):
            found = [str(result)]
        else:
            found = list(faults_of(signature, result.manifest))
            registers += [d.resources.get(REGISTERS, 0) for d in result.manifest.dispatches]
        if found:
            faults.append(f"{target.name}, {signature.name}: {'; '.join(found)}")
    most, seconds = max(registers, default=0) or "-", time.monotonic() - started
    print(f"| {target.name} | {len(cases)} | {len(faults)} | {most} | {seconds:.0f} |", flush=True)
    return faults


def faults_of(signature: sw.ConvSignature, manifest: Manifest) -> Iterator[str]:
    target = manifest.target
    kernels = [dispatch for dispatch in manifest.dispatches if dispatch.resources]
    if not kernels:
        yield "no kernel has a static report"
    for kernel in kernels:
        if target.backend == "cuda" and SPILL_BYTES not in kernel.resources:
            yield "no ptxas was found that knows this target"
        elif spilled := kernel.resources.get(SPILL_BYTES):
            yield f"{kernel.name} spills {spilled} bytes"
    if needs_matrix_units(signature, target):
        if not any(kernel.resources.get(MATRIX_INSTRUCTIONS) for kernel in kernels):
            yield "it uses no matrix units"
        whole = all(channels % 8 == 0 for channels in signature.weight_shape[:2])
        if whole and (copies := [d.name for d in manifest.dispatches if d.kind == "copy"]):
            yield f"it takes copies: {', '.join(copies)}"


if __name__ == "__main__":
    main()
