"""The launches of attention, and the sizes of their tiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import HALF_TYPES
from stridewise.core.sizes import as_typical
from stridewise.core.spec import TensorSpec
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer
from stridewise.passes.ir.index import ceil_div, round_up
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.kernels.attention import (
    MOST_GRADIENT_DEPTH,
    AttentionGradients,
    AttentionProblem,
)
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.targets.gpu.attention_kernels import (
    AttentionKernel,
    Tiles,
    grid_of,
    is_vector,
)
from stridewise.passes.targets.gpu.attention_warps import (
    BLOCK,
    VECTOR,
    PortableWarp,
    Warp,
    pitch_for,
)
from stridewise.passes.targets.gpu.builder import GpuBuilder, gpu_loops, most_elements
from stridewise.passes.targets.gpu.matrix_units import matrix_unit

_MOST_WARPS, _WIDEST_STORE = 4, 4
_STAGED = ("query", "key", "value", "gradient")


class GpuAttention(Generator[AttentionProblem | AttentionGradients, GpuTarget]):
    family = AttentionProblem | AttentionGradients
    warp: ClassVar[type[Warp]] = PortableWarp
    # The sums and scores that a lane can hold beside its operands and addresses.
    most_values: ClassVar[int] = 80
    # Of a staged tensor's buffer. An asynchronous copy takes an address instead.
    widest_load: ClassVar[int] = VECTOR

    def serves(self, problem: Any) -> bool:
        if not super().serves(problem):
            return False
        forward = problem if isinstance(problem, AttentionProblem) else problem.forward
        dtype, depth = forward.result.dtype, max(forward.sizes[axis] for axis in "dv")
        fits = forward is problem or depth <= MOST_GRADIENT_DEPTH
        return fits and dtype in HALF_TYPES and dtype in self.target.matrix_types

    def lower(
        self,
        library: KernelLibrary,
        problem: AttentionProblem | AttentionGradients,
        _: None,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        if isinstance(problem, AttentionProblem):
            kernel = self._launch(problem, problem.dispatch, AttentionKernel.forward)
            return library.launch(kernel, operands)
        by_queries, by_keys = problem.dispatches
        kernel = self._launch(problem.forward, by_queries, AttentionKernel.query_gradient)
        queries, statistics = library.launch(kernel, operands)
        kernel = self._launch(problem.forward, by_keys, AttentionKernel.key_gradients)
        return [queries, *library.launch(kernel, [*operands, statistics])]

    def _launch(
        self, problem: AttentionProblem, dispatch: Dispatch, body: Callable[[AttentionKernel], None]
    ) -> Launch:
        dtype, specs = problem.result.dtype, dispatch.operands
        unit, owns_keys = matrix_unit(self.target, dtype), body is AttentionKernel.key_gradients
        assert unit
        tiles = self._tiles(
            as_typical(problem), body is not AttentionKernel.forward, owns_keys, unit.lanes
        )
        threads = tiles.warps * unit.lanes

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            tensors = {spec.name: (spec, buffer) for spec, buffer in zip(specs, buffers)}
            warp = self.warp(b, unit, dtype, threads)
            body(AttentionKernel(warp, problem, tiles, tensors, owns_keys))

        def width(spec: TensorSpec) -> int:
            if spec.name in _STAGED:
                return self.widest_load if is_vector(spec) else 1
            run, is_result = (
                min(unit.run, _WIDEST_STORE),
                spec.name.endswith(("result", "gradient")),
            )
            return run if is_result and is_vector(spec, run) else 1

        workgroups, largest = (
            math.prod(grid_of(problem, tiles, owns_keys)),
            most_elements(specs),
        )
        widths = list(map(width, specs))
        loops = gpu_loops(
            self.target, workgroups, threads, largest, emit, widths, self.warp.builder
        )
        return Launch((problem, specs), dispatch, loops)

    def _tiles(
        self, problem: AttentionProblem, backward: bool, owns_keys: bool, lanes: int
    ) -> Tiles:
        """The largest that fit, unless the sequences are shorter."""
        sizes = problem.sizes
        own, other = (sizes["k"], sizes["q"]) if owns_keys else (sizes["q"], sizes["k"])
        depth, values = (round_up(sizes[axis], BLOCK) for axis in "dv")
        summed = depth + values if owns_keys else depth if backward else values
        both = pitch_for(depth) + pitch_for(values)

        def fits(tiles: Tiles) -> bool:
            held = tiles.bands * BLOCK * (summed + tiles.tile * (1 + backward)) // lanes
            owned = tiles.rows * (both if backward else pitch_for(depth))
            nbytes = 2 * (owned + self.warp.slots * tiles.tile * both) + 4 * BLOCK
            fills = math.prod(grid_of(problem, tiles, owns_keys)) >= 2 * self.target.processors
            needed = tiles.tile < 2 * other and (
                tiles.bands == 1 or (fills and own >= 4 * tiles.rows)
            )
            return needed and held <= self.most_values and nbytes <= self.target.shared_memory_bytes

        least = Tiles(min(_MOST_WARPS, ceil_div(own, BLOCK)), 1, BLOCK)
        shapes = (replace(least, bands=n, tile=tile) for n, tile in ((2, 64), (1, 64), (1, 32)))
        return next(filter(fits, shapes), least)
