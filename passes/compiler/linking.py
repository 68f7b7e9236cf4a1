"""Links a graph of our own launches into an artifact.

IREE compiles each kernel, and then only the host program.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stridewise.core.artifact import Artifact, Dispatch, DynamicParts, Guard, plain_symbol
from stridewise.core.plan import KernelCode, LaunchPlan, block_starts
from stridewise.core.sizes import is_static, may_be_empty
from stridewise.passes.compiler.child import run_compiler
from stridewise.passes.compiler.host import Host
from stridewise.passes.compiler.kernels import KernelBinary, KernelCompiler
from stridewise.passes.compiler.listings import write_dump
from stridewise.passes.compiler.lowered import Lowered
from stridewise.passes.compiler.planning import Planner
from stridewise.passes.ir.modules import guards_in
from stridewise.passes.targets.base import Backend
from stridewise.passes.transforms.base import Compilation
from stridewise.progress import doing


def link(
    lowered: Lowered,
    planner: Planner,
    compilation: Compilation,
    compiler: KernelCompiler,
    dump: Path | None,
) -> Artifact:
    """Compile the kernels, plan their launches, and generate the host program from that plan."""
    module, backend, interface = lowered.module, compilation.backend, lowered.program.interface
    for dispatch in (used := planner.kernels).values():
        backend.check_dispatch(dispatch)
    if dump:
        write_dump(dump, lowered.stages, {}, None)
    kernels = compiler.finish(module, used)
    plan, launched = planner.plan(backend.alignment)
    host = Host(plan, kernels, backend).text(interface.symbols)
    flags = [*backend.flags(), "--compile-from=hal", "--iree-vm-bytecode-module-strip-source-map"]
    doing("Linking")
    binary = run_compiler(host.encode(), [*flags, "--verify=false"])
    dispatches = tuple(replace(each, resources=kernels[each.name].resources) for each in launched)
    weights = {storage.key for storage in plan.storages if storage.key}
    manifest = lowered.manifest(
        compilation,
        {name: kernel.listing for name, kernel in kernels.items()},
        dispatches=dispatches,
        arena_bytes=0 if interface.symbols else block_starts(plan.blocks)[-1],
        intermediate_bytes=sum(block.nbytes for block in plan.blocks),
        scratch_bytes=max((kernel.scratch_bytes for kernel in kernels.values()), default=0),
        symbols=tuple(name for name, kernel in kernels.items() if kernel.uses_pool),
        packed_weights=tuple(sorted(weights - {plan.storages[n].key for n in plan.resident})),
        alignment=1 if backend.stages_arguments else backend.argument_alignment,
        plan=_with_code(plan, backend.code_in(binary), kernels),
    )
    if interface.symbols:
        guards = (
            *guards_in(module.operation),
            *_operand_guards(dispatches, backend),
            *planner.guards,
        )
        distinct = {guard.margin: guard for guard in reversed(guards) if not guard.always_holds}
        interface = replace(interface, guards=tuple(reversed(distinct.values())))
        manifest = replace(manifest, dynamic=DynamicParts(interface, dispatches, plan.blocks))
        manifest = manifest.at(interface.example_sizes)
    return Artifact(manifest, binary, lowered.source)


def _with_code(
    plan: LaunchPlan, spans: Mapping[str, slice], kernels: Mapping[str, KernelBinary]
) -> LaunchPlan:
    """Return the plan with what a driver needs to launch each kernel that `spans` finds."""
    code = {
        name: KernelCode(span.start, span.stop, kernel.workgroup_size, kernel.local_memory_bytes)
        for name, kernel in kernels.items()
        if (span := spans.get(plain_symbol(name)))
    }
    return replace(plan, kernels=code)


def _operand_guards(dispatches: Sequence[Dispatch], backend: Backend[Any]) -> Iterator[Guard]:
    """Yield the guards that keep each dynamic operand within the sizes that its kernel takes."""
    most = backend.most_dynamic_elements
    for dispatch in dispatches:
        subject = f"a tensor of {dispatch.origin}"
        for spec in (spec for spec in dispatch.operands if not is_static(spec.elements)):
            for size in spec.shape:
                yield Guard(size - (not may_be_empty(size)), f"{subject} would be empty")
            yield Guard(most - spec.elements, f"{subject} would have over {most:,} elements")
