"""A graph of our own launches to an artifact. IREE compiles each kernel, and then only the host."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stridewise.errors import CompileError
from stridewise.passes.artifact import Artifact, Dispatch, Need, Placing, Varying, block_starts
from stridewise.passes.backends.base import Backend
from stridewise.passes.compiler.child import run_compiler
from stridewise.passes.compiler.host import Host
from stridewise.passes.compiler.kernels import KernelCompiler
from stridewise.passes.compiler.listings import write_dump
from stridewise.passes.compiler.lowered import Lowered
from stridewise.passes.compiler.planning import Plan
from stridewise.passes.ir.launch import grid_of
from stridewise.passes.ir.modules import children, needs_in
from stridewise.passes.transforms.base import Compilation
from stridewise.progress import doing
from stridewise.sizes import is_fixed, with_sizes


def link(
    lowered: Lowered,
    plan: Plan,
    compilation: Compilation,
    compiler: KernelCompiler,
    dump: Path | None,
) -> Artifact:
    module, backend, interface = lowered.module, compilation.backend, lowered.program.interface
    used = {step.dispatch.name: step.dispatch for step in (*plan.loading, *plan.call)}
    for dispatch in used.values():
        _check(dispatch, backend)
    if dump:
        write_dump(dump, lowered.stages, {}, None)
    kernels = compiler.finish(module, used)
    declared = {
        op.attributes["sym_name"].value: grid_of(op)
        for op in children(module.operation, "stream.executable")
    }
    grids = {name: declared[name] or kernel.grid or () for name, kernel in kernels.items()}
    host = Host(plan, kernels, grids, backend)
    flags = [*backend.flags(), "--compile-from=hal", "--iree-vm-bytecode-module-strip-source-map"]
    doing("Linking")
    binary = run_compiler(host.text(interface.symbols).encode(), [*flags, "--verify=false"])
    dispatches = tuple(
        replace(each, resources=kernels[each.name].resources, grid=tuple(grids[each.name]))
        for each in (step.dispatch for step in plan.call)
    )
    weights = dict.fromkeys(s.weight for step in plan.loading for s in step.storages if s.weight)
    manifest = lowered.manifest(
        compilation,
        {name: kernel.listing for name, kernel in kernels.items()},
        dispatches=dispatches,
        arena_bytes=0 if interface.symbols else block_starts(host.blocks)[-1],
        intermediate_bytes=sum(block.nbytes for block in host.blocks),
        scratch_bytes=max((kernel.scratch_bytes for kernel in kernels.values()), default=0),
        symbols=tuple(name for name, kernel in kernels.items() if kernel.is_on_team),
        packed_weights=tuple(sorted(weights.keys() - {s.weight for s in host.constants})),
    )
    if interface.symbols:
        needs = *needs_in(module.operation), *_needs(dispatches, backend)
        distinct = {need.margin: need for need in reversed(needs) if not need.always_holds}
        placings = tuple(
            Placing(
                grids[step.dispatch.name],
                tuple(map(host.block_numbers.get, step.storages)),
                step.numbers,
            )
            for step in plan.call
        )
        interface = replace(interface, needs=tuple(reversed(distinct.values())))
        manifest = replace(manifest, varying=Varying(interface, dispatches, host.blocks, placings))
        manifest = manifest.at(symbol.example for symbol in interface.symbols)
    return Artifact(manifest, binary, lowered.source)


def _check(dispatch: Dispatch, backend: Backend[Any]) -> None:
    if len(dispatch.operands) > backend.most_bindings:
        raise CompileError(
            f"the kernel for {dispatch.origin} takes {len(dispatch.operands)} tensors, and at most "
            f"{backend.most_bindings} can be bound"
        )
    for spec in dispatch.operands:
        backend.check_size(with_sizes(spec), dispatch.source and f"a tensor of {dispatch.origin}")


def _needs(dispatches: Sequence[Dispatch], backend: Backend[Any]) -> Iterator[Need]:
    most = backend.most_changing_elements
    for dispatch in dispatches:
        subject = f"a tensor of {dispatch.origin}"
        for spec in (spec for spec in dispatch.operands if not is_fixed(spec.elements)):
            yield from (Need(size - 1, f"{subject} would be empty") for size in spec.shape)
            yield Need(most - spec.elements, f"{subject} would have over {most:,} elements")
