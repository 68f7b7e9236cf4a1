"""Replaces some of torch's functions in a captured graph, while AOTAutograd traces it.

A decomposition comes too late for these, since autograd has by then chosen what to save.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from stridewise.core.dtypes import KERNEL_FLOATS
from stridewise.passes.frontend.eager_equivalents import EAGER_EQUIVALENTS
from stridewise.passes.frontend.rewrites import class_numbers
from stridewise.passes.frontend.symbolic import is_surely
from stridewise.passes.signatures.tensors import at_least_f32, dtype_name

aten = torch.ops.aten


@contextmanager
def replaced(module: fx.GraphModule, draws: bool) -> Iterator[None]:
    """Make a graph and its subgraphs call the replacements. `draws` says that we apply dropout."""
    table: dict[Any, Callable[..., Any]] = {
        functional.cross_entropy: _cross_entropy,
        functional.interpolate: _interpolate,
    }
    table |= EAGER_EQUIVALENTS | (
        {functional.scaled_dot_product_attention: _attend} if draws else {}
    )
    graphs = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    found = {node: node.target for g in graphs for node in g.graph.nodes if node.target in table}

    def retarget(change: Callable[[fx.Node], Any]) -> None:
        for node in found:
            node.target = change(node)
        for graph in {node.graph for node in found}:
            graph.owning_module.recompile()

    def replacement(node: fx.Node) -> Any:
        new = table[node.target]
        return _attend_in_any_layout if new is _attend and _is_copied_at_once(node) else new

    retarget(replacement)
    try:
        yield
    finally:
        retarget(found.__getitem__)


def _cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
    # torch checks the arguments and gives the result's dtype. Nothing reads what it computes.
    theirs = functional.cross_entropy(*args, **kwargs)
    ours = _class_losses(*args, **kwargs)
    return theirs if ours is None else ours.to(theirs.dtype)


def _class_losses(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Return the cross-entropy for class indices, or None for any other form of it.

    All that it asks of the logits is reductions over the classes, which become one kernel. Its
    gradient is elementwise in the logits, which are all that the forward pass saves at full size.
    """
    is_legacy = size_average is not None or reduce is not None
    if is_legacy or input.dim() < 2 or target.dtype != torch.int64 or not input.shape[1]:
        return None
    x, numbers, counts = at_least_f32(input), class_numbers(input), target != ignore_index
    # The gather raises for a class that is out of range.
    classes = numbers.flatten().gather(0, torch.where(counts, target, 0).flatten())
    classes = classes.view(target.shape)
    shifted = x - x.detach().amax(1, keepdim=True)
    log_sum = shifted.exp().sum(1).log()
    losses = log_sum - torch.where(numbers == classes.unsqueeze(1), shifted, 0).sum(1)
    weights = counts.to(x.dtype)
    if weight is not None:
        weights = weights * weight[classes]
        losses = losses * weights
    if label_smoothing:
        each = torch.ones_like(numbers) if weight is None else weight.view(numbers.shape)
        others = (log_sum * each.sum() - (shifted * each).sum(1)) / x.shape[1]
        losses = losses * (1 - label_smoothing) + others * label_smoothing
    losses = torch.where(counts, losses, 0)
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Resize with ATen's own op for the gradient, where autograd would scatter each tap back."""
    settings = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    theirs, rank = functional.interpolate(input, *settings), input.dim() - 2
    given = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * rank
    factors = [None if recompute_scale_factor else each for each in given]
    # torch's decomposition and its own kernels disagree on a factor that leaves a size as it is.
    is_plain = all(
        by in (None, 1) or (isinstance(by, int | float) and is_surely(old != new))
        for by, old, new in zip(factors, input.shape[2:], theirs.shape[2:])
    )
    takes = theirs.requires_grad and dtype_name(input.dtype) in KERNEL_FLOATS and is_plain
    if not takes or antialias or mode == "area" or torch._C._are_functorch_transforms_active():
        return theirs
    name = "_upsample_nearest_exact" if mode == "nearest-exact" else f"upsample_{mode}"
    corners = [] if "nearest" in mode else [bool(align_corners)]
    sizes = theirs.shape[2:], input.shape

    def gradient(dy: Tensor) -> Any:
        return getattr(aten, f"{name}{rank}d_backward")(dy, *sizes, *corners, *factors)

    return _WithGradient.apply(input, theirs.detach(), gradient)  # type: ignore[no-untyped-call]


class _WithGradient(torch.autograd.Function):
    """Gives `result` as a function of `x` whose gradient a function computes."""

    @staticmethod
    def forward(context: Any, x: Tensor, result: Tensor, gradient: Callable[..., Any]) -> Tensor:
        context.gradient = gradient
        return result.clone()

    @staticmethod
    def backward(context: Any, *dy: Tensor) -> Any:
        return context.gradient(*dy), None, None


def _is_copied_at_once(node: fx.Node) -> bool:
    """Return whether the rest of the graph cannot tell what strides this result has."""
    return all(
        user.op == "call_method"
        and (
            user.target in ("contiguous", "reshape")
            or (user.target in ("transpose", "permute") and _is_copied_at_once(user))
        )
        for user in node.users
    )


def _attend(*args: Any, **kwargs: Any) -> Any:
    return _attend_in_any_layout(*args, layout_matters=True, **kwargs)


def _attend_in_any_layout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    layout_matters: bool = False,
    **options: Any,
) -> Any:
    """Trace attention with dropout on the CPU as the fused op that torch has only for GPUs.

    The op never runs. It is decomposed as on a GPU, and so saves no weights for its gradients.
    """
    given = attn_mask, dropout_p, is_causal
    theirs = functional.scaled_dot_product_attention(query, key, value, *given, **options)
    is_plain = query.dim() == key.dim() == value.dim() == 4 and key.shape[:2] == value.shape[:2]
    if not (query.is_cpu and 0 < dropout_p < 1 and is_plain and theirs.numel() and key.numel()):
        return theirs
    if query.shape[0] != key.shape[0] or query.shape[1] % key.shape[1]:
        return theirs
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0, -torch.inf).to(theirs.dtype)
        attn_mask = attn_mask.to(theirs.dtype) if torch.is_autocast_enabled("cpu") else attn_mask
    tensors = (each.to(theirs.dtype) for each in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        result, *_ = aten._scaled_dot_product_efficient_attention(
            *tensors, attn_mask, True, dropout_p, is_causal, scale=options.get("scale")
        )
    return result.contiguous() if layout_matters else result
