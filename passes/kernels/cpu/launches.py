"""The launches of one CPU convolution: packing, the kernel itself, and the sum of its splits."""

from collections.abc import Callable, Sequence
from functools import partial

from stridewise.passes.artifact import Dispatch
from stridewise.passes.kernels.builder import Buffer, Value
from stridewise.passes.kernels.cpu import conv
from stridewise.passes.kernels.cpu.plan import Plan
from stridewise.passes.kernels.cpu.schedule import CpuSchedule
from stridewise.passes.kernels.cpu.view import TRANSLATION, CpuBuilder
from stridewise.passes.kernels.index import ceil_div
from stridewise.passes.kernels.launches import conv_dispatch, in_nest_order, sum_dispatch
from stridewise.passes.kernels.library import KernelDefinition, KernelLibrary, Loops, flat_spec
from stridewise.passes.kernels.nest import nest_of
from stridewise.passes.kernels.problem import ConvProblem
from stridewise.passes.targets import CpuTarget


def launch_cpu_conv(
    library: KernelLibrary,
    target: CpuTarget,
    problem: ConvProblem,
    schedule: CpuSchedule,
    operands: Sequence[Value],
) -> Value:
    nest = nest_of(problem).with_winograd(schedule.winograd)
    plan = Plan(nest, schedule.lane, target.lanes, schedule.block)
    values, specs = in_nest_order(problem, operands), in_nest_order(problem, problem.operands)

    def launch(
        dispatch: Dispatch, workgroups: int, emit: Callable[..., None], *inputs: Value
    ) -> Value:
        def body(buffers: list[Buffer]) -> None:
            emit(CpuBuilder(target), *buffers)

        identity = (problem, schedule, dispatch.name)
        kernel = KernelDefinition(identity, dispatch, Loops((workgroups,), TRANSLATION, body))
        return library.launch(kernel, inputs)

    for position, tensor in enumerate(nest.operands):
        if schedule.placements[position] == "packed":
            source = specs[position]
            specs[position] = flat_spec(f"packed {source.name}", conv.packed_elements(plan, tensor))
            pair = (source, specs[position])
            moved = sum(spec.nbytes for spec in pair)
            packing = Dispatch(f"pack_{source.name}", "copy", bytes=moved, operands=pair)
            emit = partial(conv.emit_pack, plan=plan, tensor=tensor)
            values[position] = launch(
                packing, conv.packed_blocks(plan, tensor), emit, values[position]
            )

    elements, splits = problem.result.elements, schedule.splits
    main = conv_dispatch(problem, schedule, specs)
    emit = partial(conv.emit_conv, plan=plan, schedule=schedule, steps=problem.epilogue)
    result = launch(main, schedule.workgroups, emit, *values)
    if splits == 1:
        return result
    summing = sum_dispatch(problem, splits)
    emit = partial(conv.emit_sum, splits=splits, elements=elements)
    return launch(summing, ceil_div(elements, conv.SUMMED_BY_A_WORKGROUP), emit, result)
