"""Launches of the CPU kernels: packing, the convolution itself, and the sum of its splits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import Value
from stridewise.passes.kernels.cpu import conv
from stridewise.passes.kernels.cpu.plan import Plan
from stridewise.passes.kernels.cpu.schedule import CpuSchedule
from stridewise.passes.kernels.cpu.slicing import each_slice
from stridewise.passes.kernels.cpu.view import TRANSLATION, CpuBuilder
from stridewise.passes.kernels.launches import conv_dispatch, in_nest_order
from stridewise.passes.kernels.library import (
    KernelDefinition,
    KernelLibrary,
    Loops,
    Part,
    flat_spec,
)
from stridewise.passes.kernels.nest import nest_of
from stridewise.passes.kernels.problem import ConvProblem, Problem
from stridewise.passes.targets import CpuTarget


def launch_cpu_conv(
    library: KernelLibrary,
    target: CpuTarget,
    problem: Problem,
    schedule: CpuSchedule,
    operands: Sequence[Value],
) -> Value:
    if schedule.slices == 1:
        return _launch(library, target, problem, schedule, operands)
    assert isinstance(problem, ConvProblem)
    so_far: list[Value] = []
    for part, starts in each_slice(problem, schedule.slices):
        so_far = [_launch(library, target, part, schedule, [*map(Part, operands, starts), *so_far])]
    return so_far[0]


def _launch(
    library: KernelLibrary,
    target: CpuTarget,
    problem: Problem,
    schedule: CpuSchedule,
    operands: Sequence[Value | Part],
) -> Value:
    nest = nest_of(problem).with_winograd(schedule.winograd)
    plan = Plan(nest, schedule.lane, target.lanes, schedule.tile[schedule.lane], schedule.block)
    values, specs = in_nest_order(problem, operands), in_nest_order(problem, problem.operands)
    # IREE would pack every slice first, unless packing takes the sum so far as an operand.
    awaited = slice(2, None if schedule.slices > 1 else 2)
    for position, tensor in enumerate(nest.operands):
        if schedule.placements[position] == "packed":
            source = specs[position]
            packed = flat_spec(f"packed {source.name}", conv.packed_elements(plan, tensor))
            moved, bound = source.nbytes + packed.nbytes, (source, *specs[awaited], packed)
            packing = Dispatch(f"pack_{source.name}", "copy", bytes=moved, operands=bound)
            if nest.winograd:
                packing = replace(packing, name=f"winograd_{source.name}", kind="compute")
            emit = partial(conv.emit_pack, plan=plan, tensor=tensor)
            body = cpu_loops(target, conv.packed_blocks(plan, tensor), emit)
            kernel = KernelDefinition((problem, schedule, position), packing, body)
            values[position] = library.launch(kernel, [values[position], *values[awaited]])
            specs[position] = packed
    emit = partial(conv.emit_conv, plan=plan, schedule=schedule, steps=problem.epilogue)
    body = cpu_loops(target, schedule.workgroups, emit)
    dispatch = conv_dispatch(problem, schedule, specs)
    return library.launch(KernelDefinition((problem, schedule), dispatch, body), values)


def cpu_loops(target: CpuTarget, workgroups: int, emit: Callable[..., None]) -> Loops:
    """`emit` takes a builder, then the buffers."""
    return Loops((workgroups,), TRANSLATION, lambda buffers: emit(CpuBuilder(target), *buffers))
