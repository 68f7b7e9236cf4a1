"""The generator of fused attention on GPUs, which picks tile sizes and builds the launches."""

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
    MOST_GRADIENT_HEAD_DIM,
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
    """Generates FlashAttention-style kernels, forward and backward, in f16 and bf16."""

    family = AttentionProblem | AttentionGradients
    warp: ClassVar[type[Warp]] = PortableWarp
    # The most accumulators and scores that a lane can hold beside its operands and addresses.
    most_values: ClassVar[int] = 80
    # The access width of the buffers of Q, K, V and dO. It is 1 where copies take raw addresses.
    widest_load: ClassVar[int] = VECTOR

    def serves(self, problem: Any) -> bool:
        if not super().serves(problem):
            return False
        forward = problem if isinstance(problem, AttentionProblem) else problem.forward
        dtype, head_dim = forward.result.dtype, max(forward.sizes[axis] for axis in "dv")
        fits = forward is problem or head_dim <= MOST_GRADIENT_HEAD_DIM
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
        dq_dispatch, dkv_dispatch = problem.dispatches
        kernel = self._launch(problem.forward, dq_dispatch, AttentionKernel.backward_dq)
        dq, statistics = library.launch(kernel, operands)
        kernel = self._launch(problem.forward, dkv_dispatch, AttentionKernel.backward_dk_dv)
        return [dq, *library.launch(kernel, [*operands, statistics])]

    def _launch(
        self, problem: AttentionProblem, dispatch: Dispatch, body: Callable[[AttentionKernel], None]
    ) -> Launch:
        """Return the launch of the kernel that `body`, a method of `AttentionKernel`, emits."""
        dtype, specs = problem.result.dtype, dispatch.operands
        backward = body is not AttentionKernel.forward
        owns_keys = body is AttentionKernel.backward_dk_dv
        unit = matrix_unit(self.target, dtype)
        assert unit
        tiles = self._tiles(as_typical(problem), backward, owns_keys, unit.lanes)
        threads = tiles.warps * unit.lanes

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            tensors = {spec.name: (spec, buffer) for spec, buffer in zip(specs, buffers)}
            warp = self.warp(b, unit, dtype, threads)
            body(AttentionKernel(warp, problem, tiles, tensors, owns_keys))

        def width(spec: TensorSpec) -> int:
            if spec.name in _STAGED:
                return self.widest_load if is_vector(spec) else 1
            run = min(unit.run, _WIDEST_STORE)
            is_result = spec.name.endswith(("result", "gradient"))
            return run if is_result and is_vector(spec, run) else 1

        workgroups = math.prod(grid_of(problem, tiles, owns_keys))
        widths, builder = list(map(width, specs)), self.warp.builder
        largest = most_elements(specs)
        loops = gpu_loops(self.target, workgroups, threads, largest, emit, widths, builder)
        return Launch((problem, specs), dispatch, loops)

    def _tiles(
        self, problem: AttentionProblem, backward: bool, owns_keys: bool, lanes: int
    ) -> Tiles:
        """Return the largest tiles that fit in registers and shared memory.

        Short sequences get smaller tiles, and so do grids that would not fill the GPU.
        """
        sizes = problem.sizes
        own, other = (sizes["k"], sizes["q"]) if owns_keys else (sizes["q"], sizes["k"])
        qk_dim, v_dim = (round_up(sizes[axis], BLOCK) for axis in "dv")
        # The accumulators of one own position hold a row of dK and dV, of dQ, or of O.
        acc_columns = qk_dim + v_dim if owns_keys else qk_dim if backward else v_dim
        pitches = pitch_for(qk_dim) + pitch_for(v_dim)

        def fits(tiles: Tiles) -> bool:
            # A lane also holds its part of S and, in the backward pass, of dP.
            held = tiles.bands * BLOCK * (acc_columns + tiles.tile * (1 + backward)) // lanes
            owned = tiles.rows * (pitches if backward else pitch_for(qk_dim))
            nbytes = 2 * (owned + self.warp.stages * tiles.tile * pitches) + 4 * BLOCK
            fills = math.prod(grid_of(problem, tiles, owns_keys)) >= 2 * self.target.processors
            bands_pay = tiles.bands == 1 or (fills and own >= 4 * tiles.rows)
            needed = tiles.tile < 2 * other and bands_pay
            return needed and held <= self.most_values and nbytes <= self.target.shared_memory_bytes

        least = Tiles(min(_MOST_WARPS, ceil_div(own, BLOCK)), 1, BLOCK)
        shapes = (replace(least, bands=n, tile=tile) for n, tile in ((2, 64), (1, 64), (1, 32)))
        return next(filter(fits, shapes), least)
