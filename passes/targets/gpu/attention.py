"""The generator of fused attention on GPUs, which picks tile sizes and builds the launches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import F32, HALF_TYPES, KERNEL_FLOATS, DType
from stridewise.core.sizes import as_typical, at_most
from stridewise.core.spec import TensorSpec, dense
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
from stridewise.passes.targets.gpu import attention_kernels as kernels
from stridewise.passes.targets.gpu.attention_cooperative import CooperativeWarp
from stridewise.passes.targets.gpu.attention_fma import FmaWarp
from stridewise.passes.targets.gpu.attention_masks import mask_ranges
from stridewise.passes.targets.gpu.attention_softmax import PerQuery
from stridewise.passes.targets.gpu.attention_tiles import Tiled, grid_of, stages_mask, width_of
from stridewise.passes.targets.gpu.attention_warps import BLOCK, PortableWarp, Tiles, Warp
from stridewise.passes.targets.gpu.builder import (
    GpuBuilder,
    gpu_loops,
    most_elements,
    require_short_loops,
)
from stridewise.passes.targets.gpu.matrix_units import Cooperative, matrix_unit

Body = Callable[[Tiled], None]

_STAGED = ("query", "key", "value", "gradient")
# With no more keys than this, there are too few tiles to skip any.
_FEW_KEYS = 128


class GpuAttention(Generator[AttentionProblem | AttentionGradients, GpuTarget]):
    """Generates FlashAttention-style kernels, forward and backward."""

    family = AttentionProblem | AttentionGradients

    def warp_for(self, dtype: DType) -> type[Warp]:
        """Return the instructions for tensors of a dtype."""
        if isinstance(matrix_unit(self.target, dtype), Cooperative):
            return CooperativeWarp
        return (
            PortableWarp if dtype in HALF_TYPES and dtype in self.target.matrix_types else FmaWarp
        )

    def serves(self, problem: Any) -> bool:
        if not super().serves(problem):
            return False
        forward = problem if isinstance(problem, AttentionProblem) else problem.forward
        body = kernels.forward if forward is problem else kernels.backward_dk_dv
        deepest = math.inf if forward is problem else MOST_GRADIENT_HEAD_DIM
        depth = max(forward.sizes[axis] for axis in "dv")
        if forward.result.dtype not in KERNEL_FLOATS or depth > deepest:
            return False
        least = Tiles(self.warp_for(forward.result.dtype).fewest_warps, 1, BLOCK)
        return self._shared_bytes(forward, body, least) <= self.target.shared_memory_bytes

    def lower(
        self,
        library: KernelLibrary,
        problem: AttentionProblem | AttentionGradients,
        _: None,
        operands: Sequence[ir.Value],
    ) -> list[ir.Value]:
        given = dict(zip(problem.operands, operands))
        if isinstance(problem, AttentionProblem):
            tiles = self._tiles(problem, kernels.forward)
            return self._launch(library, problem, kernels.forward, tiles, given, [problem.result])
        forward, (dq, *others) = problem.forward, problem.results
        tiles = self._tiles(forward, kernels.backward_dq)
        shape = *forward.batch, len(PerQuery._fields), round_up(forward.sizes["q"], tiles.rows)
        written = dq, (saved := dense("statistics", shape, F32))
        first, statistics = self._launch(
            library, forward, kernels.backward_dq, tiles, given, written
        )
        given = {s: value for s, value in given.items() if s.name != "delta"} | {saved: statistics}
        tiles = self._tiles(forward, kernels.backward_dk_dv, longest=tiles.rows)
        return [
            first,
            *self._launch(library, forward, kernels.backward_dk_dv, tiles, given, others),
        ]

    def _launch(
        self,
        library: KernelLibrary,
        problem: AttentionProblem,
        body: Body,
        tiles: Tiles,
        given: dict[TensorSpec, ir.Value],
        written: Sequence[TensorSpec],
    ) -> list[ir.Value]:
        target, dtype, owns_keys = self.target, problem.result.dtype, body is kernels.backward_dk_dv
        warp = self.warp_for(dtype)
        sizes = problem.sizes
        others = sizes["q"] * problem.group if owns_keys else sizes["k"]
        # A step's loops copy two tiles, and run along both depths and twice along the tile.
        depths = round_up(sizes["d"], BLOCK) + round_up(sizes["v"], BLOCK)
        threads = tiles.warps * warp.lanes(target, dtype)
        step = tiles.tile * depths // threads + depths + tiles.tile + 1
        steps = ceil_div(others, tiles.tile) + problem.group + 4
        require_short_loops(library, steps * step, "attention's sequence")
        for mask in (each for each in problem.masks if not at_most(each.shape[-1], _FEW_KEYS)):
            given = given | mask_ranges(library, problem, given[mask], tiles.rows, owns_keys)
        specs = *given, *written

        def emit(b: GpuBuilder, *buffers: Buffer) -> None:
            tensors = {spec.name: (spec, buffer) for spec, buffer in zip(specs, buffers)}
            body(Tiled(warp(b, target, dtype, tiles), problem, tensors, owns_keys))

        def width(spec: TensorSpec) -> int:
            copied, loaded, stored = warp.widths(target, dtype)
            if spec.name == "statistics":
                return min(stored, 2) if owns_keys else 1
            if spec.name in _STAGED:
                return min(width_of(spec, copied), loaded)
            return width_of(spec, stored) if spec in written else 1

        counts = math.prod(grid_of(problem, tiles, owns_keys)), threads
        widths = list(map(width, specs))
        loops = gpu_loops(target, *counts, most_elements(specs), emit, widths, warp.builder)
        dispatch = _described(problem, body, specs, len(written))
        return library.launch(Launch((problem, specs), dispatch, loops), list(given.values()))

    def _tiles(self, problem: AttentionProblem, body: Body, longest: int = 256) -> Tiles:
        """Return the largest tiles that fit in registers and shared memory.

        Short sequences get smaller tiles, and so do grids that would not fill the GPU.
        """
        problem, dtype = as_typical(problem), problem.result.dtype
        sizes, warp, owns_keys = problem.sizes, self.warp_for(dtype), body is kernels.backward_dk_dv
        own, other = (sizes["k"], sizes["q"]) if owns_keys else (sizes["q"], sizes["k"])
        qk_dim, v_dim = (round_up(sizes[axis], BLOCK) for axis in "dv")
        # The accumulators of one own position hold a row of O, of dQ, or of dK and dV. Beside them
        # are its scores and, in the backward pass, dP. Asynchronous matmuls also hold on to P.
        columns = v_dim if body is kernels.forward else qk_dim + v_dim * owns_keys
        matrices = 1 + (body is not kernels.forward) + warp.is_async / 2 + owns_keys / 2

        def fits(tiles: Tiles) -> bool:
            held = (
                tiles.bands
                * BLOCK
                * (columns + tiles.tile * matrices)
                / warp.lanes(self.target, dtype)
            )
            fills = math.prod(grid_of(problem, tiles, owns_keys)) >= 2 * self.target.processors
            is_needed = tiles.tile < 2 * other and tiles.tile <= longest
            rows_pay = tiles.rows <= 64 or (fills and own >= 4 * tiles.rows)
            has_room = self._shared_bytes(problem, body, tiles) <= self.target.shared_memory_bytes
            return is_needed and rows_pay and held <= warp.most_values and has_room

        enough = max(1 << (ceil_div(own, BLOCK) - 1).bit_length(), warp.fewest_warps)
        choices = [replace(each, warps=min(each.warps, enough)) for each in warp.choices]
        smaller = (Tiles(n, 1, BLOCK) for n in (4, 2) if warp.fewest_warps <= n <= enough)
        roomy = (
            t
            for t in smaller
            if self._shared_bytes(problem, body, t) <= self.target.shared_memory_bytes
        )
        return next(filter(fits, choices), None) or next(roomy, Tiles(warp.fewest_warps, 1, BLOCK))

    def _shared_bytes(self, problem: AttentionProblem, body: Body, tiles: Tiles) -> int:
        warp = self.warp_for(dtype := problem.result.dtype)
        depths, streamed = [problem.sizes[axis] for axis in "dv"], warp.stages * tiles.tile
        shapes = [(tiles.rows, depth) for depth in depths[: 1 if body is kernels.forward else 2]]
        shapes += [(streamed, depth) for depth in depths]
        mask = (
            (tiles.rows + warp.padding) * (tiles.tile + warp.padding) * warp.stages * dtype.itemsize
        )
        scratch = warp.scratch_bytes(tiles) + mask * stages_mask(warp, problem)
        return sum(warp.tile_bytes(*shape, dtype) for shape in shapes) + scratch


def _described(
    problem: AttentionProblem, body: Body, specs: Sequence[TensorSpec], written: int
) -> Dispatch:
    described: dict[Body, tuple[str, str]] = {
        kernels.forward: ("attention", "dv"),
        kernels.backward_dq: ("attention_dq", "dvd"),
        kernels.backward_dk_dv: ("attention_dkv", "dvvd"),
    }
    name, gemms = described[body]
    return problem.describe(name, specs, gemms, written)
