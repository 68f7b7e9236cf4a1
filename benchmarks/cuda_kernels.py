"""The GPU suite's dense channels-last kernels, as ptxas and the simulator see them. Needs no card.

It fails on a spill, a serialized wgmma, a bank conflict in a main loop, or wasted sectors.
"""

import argparse
import math
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from cases import dense_channels_last, suite
from iree.compiler import ir
from ptx_events import SECTOR_BYTES, Events, count_events

import stridewise as sw
from stridewise.core import artifact
from stridewise.core.targets import Target
from stridewise.passes.compiler.standalone import compile_launches
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.kernels.gemm.problem import GemmProblem
from stridewise.passes.targets.cuda.gemm_launches import TensorCoreGemms
from stridewise.passes.targets.cuda.heuristics import ranked_schedules
from stridewise.passes.targets.cuda.schedule import TensorCoreSchedule
from stridewise.passes.targets.registry import resolve_target
from stridewise.runtime_bench.check.convolutions import scaled
from stridewise.runtime_bench.tuning.candidates import problems_in

LEAST_SECTOR_USE = 0.9
COLUMNS = ("Case", "Schedule", "Registers", "Spills", "Serialized", "Conflicts", "Sectors", "Step")

# The nearest schedule that it has, and its events under that one.
Rival = Callable[[GemmProblem, TensorCoreSchedule], tuple[TensorCoreSchedule, Events]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cuda:sm_90")
    parser.add_argument("--dtype", default="float16", help="float32 means TF32")
    parser.add_argument("--filter", default="", help="a regular expression for the f32 names")
    parser.add_argument(
        "--rival",
        type=Path,
        help="a file whose events(problem, schedule) counts another generator's kernel, "
        "whose steps must be no shorter than ours",
    )
    arguments = parser.parse_args()
    rival = arguments.rival and runpy.run_path(str(arguments.rival))["events"]
    columns = [*COLUMNS, *["Ours against the rival's"] * bool(rival)]
    print("| " + " | ".join(columns) + " |\n" + "| --- " * len(columns) + "|")
    cases = filter(dense_channels_last, suite(pattern=arguments.filter))
    target = resolve_target(arguments.target)
    good = [check(replace(scaled(each), dtype=arguments.dtype), target, rival) for each in cases]
    print(f"\n{sum(good)} of {len(good)} cases pass: compiled and simulated, not timed")
    raise SystemExit(not good or not all(good))


def check(signature: sw.ConvSignature, target: Target, rival: Rival | None) -> bool:
    (problem,) = problems_in(sw.export(signature), target, artifact.Options())
    schedule = ranked_schedules(problem, target)[0]
    resources, events = zip(*examine(problem, target, schedule))
    if any(artifact.SPILL_BYTES not in each for each in resources):
        raise SystemExit(f"no ptxas was found that knows {target.name}")
    faults = [
        sum(each[artifact.SPILL_BYTES] for each in resources),
        sum(each.get(artifact.SERIALIZED_WGMMA, 0) for each in resources),
        sum(each.loop_conflicts for each in events),
    ]
    use = sum(e.used_bytes for e in events) / sum(e.sectors for e in events) / SECTOR_BYTES
    registers = max(each[artifact.REGISTERS] for each in resources)
    step = step_of(events)
    cells = [signature.name, schedule, registers, *faults, f"{use:.0%}", round(step)]
    longest = math.inf
    if rival:
        common, theirs = rival(problem, schedule)
        if common != schedule:
            step = step_of([each for _, each in examine(problem, target, common)])
        longest = step_of([theirs])
        cells.append(f"{step:.0f} : {longest:.0f}" + f" with {common}" * (common != schedule))
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return not any(faults) and use >= LEAST_SECTOR_USE and step <= longest


def step_of(launches: Sequence[Events]) -> float:
    (step,) = (each.step_instructions for each in launches if each.step_instructions)
    return step


def examine(
    problem: GemmProblem, target: Target, schedule: TensorCoreSchedule
) -> list[tuple[dict[str, int], Events]]:
    """For each launch. Only the generator knows the grids: a binary computes them as it runs."""
    grids = {}

    def lower(library: KernelLibrary, operands: list[ir.Value]) -> list[ir.Value]:
        launch = library.launch

        def noting(kernel: Launch, values: Sequence[ir.Value]) -> list[ir.Value]:
            grids[kernel.dispatch.operands] = math.prod(kernel.body.workgroups)
            return launch(kernel, values)

        library.launch = noting
        return TensorCoreGemms(target, artifact.Options()).lower(
            library, problem, schedule, operands
        )

    built = compile_launches(problem.label, problem.operands, problem.result, target, lower)
    modules = [text.decode() for text in re.findall(rb"\.version [^\0]+", built.binary)]
    examined = []
    for dispatch in built.manifest.dispatches:
        known = dict(dispatch.resources)
        sizes = (known[artifact.WORKGROUP_SIZE], 1, 1), known[artifact.SHARED_MEMORY_BYTES]
        buffers = [range(spec.nbytes) for spec in dispatch.operands]
        name, blocks = artifact.plain_symbol(dispatch.name), grids[dispatch.operands]
        ptx = next(text for text in modules if name in text)
        examined.append((known, count_events(ptx, name, (blocks, 1, 1), *sizes, buffers)))
    return examined


if __name__ == "__main__":
    main()
