"""The launches of a CPU convolution or matmul: packing, the main kernel and split-K reduction."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import I8
from stridewise.core.sizes import smallest
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div
from stridewise.passes.ir.launch import KernelLibrary, Launch, Part, flat_spec
from stridewise.passes.kernels.gemm.launches import (
    conv_dispatch,
    in_nest_order,
    reduce_splits,
    split_k_reduction,
)
from stridewise.passes.kernels.gemm.nest import Nest, Tensor, nest_of, tap_axis
from stridewise.passes.kernels.gemm.problem import ConvProblem, GemmProblem
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.maps.problem import Map
from stridewise.passes.targets.cpu import conv
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops
from stridewise.passes.targets.cpu.heuristics import choose_cpu_schedule
from stridewise.passes.targets.cpu.schedule import IN_PLACE, CpuSchedule
from stridewise.passes.targets.cpu.slicing import each_slice
from stridewise.passes.targets.cpu.space import cpu_neighbours, cpu_starts
from stridewise.passes.targets.cpu.stepping import plan_for

_SUMMED_BY_A_WORKGROUP, _FLOPS_FOR_A_WORKGROUP = 8192, 2**18


class CpuGemms(Generator[Any, CpuTarget]):
    """Generates convolutions and matmuls for the CPU, and their default and candidate schedules."""

    family, schedule_version = GemmProblem, "cpu-1"
    schedule_types: ClassVar[tuple[type, ...]] = (CpuSchedule,)

    def default(self, problem: GemmProblem) -> CpuSchedule:
        return choose_cpu_schedule(problem, self.target, self._allows_winograd(problem))

    def generalized(self, problem: GemmProblem, schedule: CpuSchedule) -> CpuSchedule:
        schedule = replace(schedule, paired=schedule.nest_for(problem).paired)
        nest = schedule.nest_for(problem)
        block = {axis: n for axis, n in schedule.block.items() if axis in nest.extents}
        block |= {axis: 1 for axis in nest.blocked_axes if axis not in block}
        plan = plan_for(nest, replace(schedule, block=block), self.target)
        placements = tuple(
            "staged" if placement == IN_PLACE and not plan.allows_in_place(tensor) else placement
            for tensor, placement in zip((*nest.operands, nest.result), schedule.placements)
        )
        splits = smallest(schedule.splits, plan.chunks)
        workgroups = smallest(
            max(schedule.workgroups, self.target.cores),
            plan.result_blocks * splits,
            ceil_div(problem.flops, _FLOPS_FOR_A_WORKGROUP),
        )
        schedule = replace(schedule, placements=placements, block=block, slices=1)
        return replace(schedule, splits=splits, workgroups=workgroups)

    def starts(self, problem: GemmProblem) -> list[CpuSchedule]:
        return cpu_starts(problem, self.target, self._allows_winograd(problem))

    def neighbours(self, problem: GemmProblem, schedule: CpuSchedule) -> list[CpuSchedule]:
        return cpu_neighbours(problem, self.target, schedule)

    def allowances(self, problem: GemmProblem) -> tuple[object, ...]:
        nest, winograd = nest_of(problem), self._allows_winograd(problem)
        # The first release took Winograd along a causal axis too, and those tunings must not apply.
        barred = winograd and any(nest.extents[tap_axis(a)] == 3 for a in nest.causal_axes)
        # Quads that were tuned with VNNI, or for narrow weights, may saturate without.
        allows_quads = problem.dtype == I8 and (problem.narrow_filter or self.target.has_vnni)
        return (winograd, *["causal"] * barred, *["quads"] * allows_quads)

    def _allows_winograd(self, problem: GemmProblem) -> bool:
        is_exact = isinstance(problem, ConvProblem) and problem.exact
        return self.options.winograd and not (is_exact and problem.dtype.is_float)

    def lower(
        self,
        library: KernelLibrary,
        given: "GemmProblem | _Placed",
        schedule: CpuSchedule,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        problem, place = given if isinstance(given, _Placed) else (given, None)
        if schedule.slices == 1:
            written = _launch(library, self.target, problem, schedule, operands, place)
            if schedule.splits == 1:
                return written
            reduction = _split_k_reduction(self.target, problem, schedule.splits)
            return library.launch(reduction, written)
        assert isinstance(problem, ConvProblem)
        so_far: list[ir.Value] = []
        for part, starts in each_slice(problem, schedule.slices):
            parts = map(Part, operands, starts)
            so_far = _launch(library, self.target, part, schedule, [*parts, *so_far])
        return so_far

    def writing_into(self, problem: GemmProblem, copy: Map) -> "_Placed | None":
        nest = nest_of(problem)
        axes, order = nest.result.axes, nest.result.memory_order
        strided = copy.target.reshaped(copy.shape, [axes[axis].size for axis in order])
        if nest.computes_filter or not strided or strided.strides[-1] != 1:
            return None
        strides = tuple(zip(order, strided.strides))
        return _Placed(problem, _Place(copy.result, strided.offset, strides))


class _Place(NamedTuple):
    """The offset and strides of a result within a larger tensor, such as a concatenation."""

    whole: TensorSpec
    start: int
    strides: tuple[tuple[str, int], ...]

    def of(self, nest: Nest) -> Nest:
        axes = {a: replace(at, stride=dict(self.strides)[a]) for a, at in nest.plain.axes.items()}
        return replace(nest, plain=Tensor("plain", axes))


class _Placed(NamedTuple):
    problem: GemmProblem
    place: _Place


def _split_k_reduction(target: CpuTarget, problem: GemmProblem, splits: int) -> Launch:
    elements, each = problem.result.elements, _SUMMED_BY_A_WORKGROUP

    def emit(b: CpuBuilder, parts: Buffer, total: Buffer) -> None:
        first = b.workgroup * each
        for start, count in b.pieces(b.min(each, elements - first), b.lanes):
            value = reduce_splits(b, problem, splits, parts, first + start, b.lanes, count)
            b.store(value, total, first + start, count)

    return split_k_reduction(problem, splits, cpu_loops(target, ceil_div(elements, each), emit))


def _launch(
    library: KernelLibrary,
    target: CpuTarget,
    problem: GemmProblem,
    schedule: CpuSchedule,
    operands: Sequence[ir.Value | Part],
    place: _Place | None = None,
) -> list[ir.Value]:
    """Launch a packing kernel for each packed operand, and then the main kernel."""
    nest = schedule.nest_for(problem)
    if place:
        nest, (*operands, whole) = place.of(nest), operands
    plan = plan_for(nest, schedule, target)
    values, specs = in_nest_order(problem, operands), in_nest_order(problem, problem.operands)
    plain_values, plain_specs = values[:2], specs[:2]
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
            kernel = Launch(plan.staging_of(tensor), packing, body)
            (values[position],) = library.launch(kernel, [values[position], *values[awaited]])
            specs[position] = packed
    for position in conv.also_unpacked(schedule):
        values.append(plain_values[position])
        specs.append(plain_specs[position])
    emit = partial(
        conv.emit_conv, plan=plan, plain=nest_of(problem), schedule=schedule, term=problem.term
    )
    identity: list[object] = [problem, schedule]
    dispatch = conv_dispatch(problem, schedule, specs)
    if place:
        emit = partial(emit, start=place.start)
        dispatch = replace(dispatch, operands=(*specs, place.whole))
        values, identity = [*values, whole], [*identity, place]
    body = cpu_loops(target, schedule.workgroups, emit)
    return library.launch(Launch(tuple(identity), dispatch, body), values)
