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
from stridewise.passes.kernels.index import ceil_div
from stridewise.passes.kernels.launches import conv_dispatch, in_nest_order
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary, Loops, flat_spec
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
        so_far = [
            _launch(library, target, part, schedule, [*operands, *so_far], starts, after=so_far)
        ]
    return so_far[0]


def _launch(
    library: KernelLibrary,
    target: CpuTarget,
    problem: Problem,
    schedule: CpuSchedule,
    operands: Sequence[Value],
    starts: Sequence[int] = (),
    after: Sequence[Value] = (),
) -> Value:
    """Packing waits for `after` by taking it as an operand. IREE would pack every slice first."""
    nest = nest_of(problem).with_winograd(schedule.winograd)
    plan = Plan(nest, schedule.lane, target.lanes, schedule.tile[schedule.lane], schedule.block)
    values, specs = in_nest_order(problem, operands), in_nest_order(problem, problem.operands)
    starts = list(starts)
    for position, tensor in enumerate(nest.operands):
        if schedule.placements[position] == "packed":
            source = specs[position]
            specs[position] = flat_spec(f"packed {source.name}", conv.packed_elements(plan, tensor))
            pair = (source, specs[position])
            moved = sum(spec.nbytes for spec in pair)
            bound = (source, *problem.extras[: len(after)], specs[position])
            packing = Dispatch(f"pack_{source.name}", "copy", bytes=moved, operands=bound)
            if nest.winograd:
                packing = replace(packing, name=f"winograd_{source.name}", kind="compute")
            emit = partial(conv.emit_pack, plan=plan, tensor=tensor)
            body = cpu_loops(target, conv.packed_blocks(plan, tensor), emit)
            kernel = KernelDefinition((problem, schedule, position), packing, body)
            values[position] = library.launch(
                kernel, [values[position], *after], starts[position : position + 1]
            )
            if starts:
                starts[position] = 0
    emit = partial(conv.emit_conv, plan=plan, schedule=schedule, steps=problem.epilogue)
    body = cpu_loops(target, schedule.workgroups, emit)
    dispatch = conv_dispatch(problem, schedule, specs)
    return library.launch(KernelDefinition((problem, schedule), dispatch, body), values, starts)


def cpu_sum(target: CpuTarget, splits: int, elements: int) -> Loops:
    emit = partial(conv.emit_sum, splits=splits, elements=elements)
    return cpu_loops(target, ceil_div(elements, conv.SUMMED_BY_A_WORKGROUP), emit)


def cpu_loops(target: CpuTarget, workgroups: int, emit: Callable[..., None]) -> Loops:
    """`emit` takes a builder, then the buffers."""
    return Loops((workgroups,), TRANSLATION, lambda buffers: emit(CpuBuilder(target), *buffers))
