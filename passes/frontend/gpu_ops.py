"""Decomposes the ops that only torch's CUDA and ROCm builds produce into portable ones.

A workspace keeps the layout of torch's own kernel, since that may be what computes the gradient.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from stridewise.passes.signatures.tensors import at_least_f32

aten = torch.ops.aten


def expose_batch_norm_updates(graph: fx.Graph) -> None:
    """Make torch decompose `miopen_batch_norm` before it functionalizes a graph.

    That op's schema hides that it updates the running statistics, so the updates would be lost.
    Inductor registers the remedy when it is imported, and a second registration would raise.
    """
    if torch.version.hip or any("miopen_batch_norm" in str(node.target) for node in graph.nodes):
        importlib.import_module("torch._inductor.decomposition")


def _wide(tensor: Tensor, bias: Tensor | None = None) -> Tensor:
    return at_least_f32(tensor) if bias is None else at_least_f32(tensor) + bias


def _miopen_batch_norm(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    result, *statistics = aten.native_batch_norm(x, weight, *rest)
    training = rest[3]
    return result, *(statistics if training else (weight.new_zeros(0), weight.new_zeros(0)))


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    i, f, g, o = (_wide(from_input, input_bias) + _wide(from_hidden, hidden_bias)).chunk(4, 1)
    i, f, g, o = gates = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    results = o * new_cell.tanh(), new_cell, torch.cat(gates, 1)
    return tuple(each.to(cell.dtype).contiguous() for each in results)


def _lstm_cell_backward(
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    if d_hidden is None and d_cell is None:
        return None, None, None
    (i, f, g, o), squashed = _wide(gates).chunk(4, 1), _wide(new_cell).tanh()
    dh, dc = (torch.zeros_like(o) if each is None else _wide(each) for each in (d_hidden, d_cell))
    dc = dc + dh * o * (1 - squashed * squashed)
    parts = dc * g * i * (1 - i), dc * cell * f * (1 - f), dc * i * (1 - g * g)
    d_gates = torch.cat([*parts, dh * squashed * o * (1 - o)], 1).to(cell.dtype)
    return d_gates, (dc * f).to(cell.dtype).contiguous(), d_gates.sum(0) if has_bias else None


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    xr, xz, xn = _wide(from_input, input_bias).chunk(3, 1)
    hr, hz, hn = _wide(from_hidden, hidden_bias).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    results = n + z * (hidden - n), torch.cat([r, z, n, _wide(hidden), hn], 1)
    return tuple(each.to(hidden.dtype).contiguous() for each in results)


def _gru_cell_backward(dy: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    r, z, n, hidden, hn = _wide(saved).chunk(5, 1)
    dn = dy * (1 - z) * (1 - n * n)
    shared = dn * hn * r * (1 - r), dy * (hidden - n) * z * (1 - z)
    d_gates = [torch.cat([*shared, last], 1).to(dy.dtype) for last in (dn, dn * r)]
    d_biases = (each.sum(0) if has_bias else None for each in d_gates)
    return *d_gates, (dy * z).to(dy.dtype).contiguous(), *d_biases


def _in_result_type(op: Any) -> Callable[..., Any]:
    """Return a decomposition of a matmul whose last argument is the dtype of its result."""
    return lambda *args, **scales: op(*(each.to(args[-1]) for each in args[:-1]), **scales)


def _affine_grid(theta: Tensor, *size: int) -> Any:
    return aten.affine_grid_generator(theta, size, True)


GPU_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.miopen_batch_norm.default: _miopen_batch_norm,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    # cuDNN's sampler is bilinear, pads with zeros, and aligns the corners.
    aten.cudnn_grid_sampler.default: lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
    aten.cudnn_affine_grid_generator.default: _affine_grid,
    **{op.dtype: _in_result_type(op.default) for op in (aten.mm, aten.bmm, aten.addmm)},
}
