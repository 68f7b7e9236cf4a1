"""The signature of scaled dot-product attention or of its gradients."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.core.layout import AnyLayout
from stridewise.core.permutation import Permutation
from stridewise.core.spec import TensorSpec, dense
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures import fields
from stridewise.passes.signatures.attention_math import BACKWARD, scale_of, whole_mask
from stridewise.passes.signatures.normalization import DIRECTIONS
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import dtype_name

# The axes are batch, heads, sequence and head dimension.
AXES = "BHSD"


@dataclasses.dataclass(frozen=True, init=False)
class AttentionSignature(Signature):
    """Scaled dot-product attention, on tensors of shape `(batch, heads, sequence, head_dim)`.

    Keys and values may have fewer heads than queries. "forward" is `(q, k, v[, mask]) -> y`, and
    "backward" is `(dy, q, k, v, y[, mask]) -> (dq, dk, dv)`. The mask is added to the scores.
    """

    # Inputs stay small, since larger scores leave even f32 too few digits for the softmax.
    needs_decomposing, has_portable_ir, largest_inputs = True, False, 1

    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    mask_shape: tuple[int, ...] | None
    is_causal: bool
    scale: float | None
    dtype: torch.dtype
    query_layout: str
    key_layout: str
    value_layout: str
    output_layout: str
    direction: str

    def __init__(
        self,
        query_shape: Sequence[int],
        key_shape: Sequence[int] | None = None,
        value_shape: Sequence[int] | None = None,
        *,
        mask_shape: Sequence[int] | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        dtype: torch.dtype | str = torch.float32,
        layout: AnyLayout = None,
        query_layout: AnyLayout = None,
        key_layout: AnyLayout = None,
        value_layout: AnyLayout = None,
        output_layout: AnyLayout = None,
        direction: str = "forward",
    ) -> None:
        query = fields.shape("query_shape", query_shape)
        key = fields.shape("key_shape", query if key_shape is None else key_shape)
        mask = None if mask_shape is None else fields.shape("mask_shape", mask_shape)
        if not (scale is None or (isinstance(scale, int | float) and math.isfinite(scale))):
            raise InvalidValueError(f"scale must be a number, got {scale!r}")
        vars(self).update(
            query_shape=query,
            key_shape=key,
            value_shape=fields.shape("value_shape", key if value_shape is None else value_shape),
            mask_shape=None if mask is None else (1,) * (len(AXES) - len(mask)) + mask,
            is_causal=fields.flag("is_causal", is_causal),
            scale=None if scale is None else float(scale),
            dtype=fields.float_dtype(dtype),
            query_layout=_layout("query_layout", query_layout or layout),
            key_layout=_layout("key_layout", key_layout or layout),
            value_layout=_layout("value_layout", value_layout or layout),
            output_layout=_layout("output_layout", output_layout or layout),
            direction=fields.choice("direction", direction, DIRECTIONS),
        )
        self._check()

    def _check(self) -> None:
        q, k, v, mask = self.query_shape, self.key_shape, self.value_shape, self.mask_shape
        ranked = len(q) == len(k) == len(v) == len(AXES)
        if not (ranked and q[::3] == k[::3] and k[:3] == v[:3] and q[1] % k[1] == 0):
            raise InvalidValueError(
                f"query_shape {q}, key_shape {k} and value_shape {v} must be (B, H, L, D), "
                "(B, G, S, D) and (B, G, S, E), where G divides H"
            )
        scores = (*q[:3], k[2])
        if mask and (len(mask) > len(q) or any(n not in (1, m) for n, m in zip(mask, scores))):
            raise InvalidValueError(f"mask_shape {mask} must broadcast to the scores' {scores}")
        if mask and self.is_causal:
            raise InvalidValueError("is_causal cannot be combined with a mask")

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of `y`, which is the query's with the value's head dimension."""
        return (*self.query_shape[:3], self.value_shape[3])

    def _spec(self, name: str) -> TensorSpec:
        if name == "mask":
            return dense(name, self.mask_shape or (), dtype_name(self.dtype))
        role = {"q": "query", "k": "key", "v": "value", "y": "output"}[name[-1]]
        order = Permutation.between(AXES, getattr(self, f"{role}_layout")).axes
        return TensorSpec(name, getattr(self, f"{role}_shape"), dtype_name(self.dtype), order)

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        names = ["q", "k", "v"] if self.direction == "forward" else ["dy", "q", "k", "v", "y"]
        return tuple(map(self._spec, names + ["mask"] * bool(self.mask_shape)))

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self._spec, ["y"] if self.direction == "forward" else ["dq", "dk", "dv"]))

    @property
    def flops(self) -> int:
        d_qk, d_v = self.query_shape[3], self.value_shape[3]
        each = d_qk + d_v if self.direction == "forward" else 3 * d_qk + 2 * d_v
        return 2 * math.prod(self.query_shape[:3]) * self.key_shape[2] * each

    @property
    def name(self) -> str:
        q, k, v, mask = (
            "x".join(map(str, shape or ()))
            for shape in (self.query_shape, self.key_shape, self.value_shape, self.mask_shape)
        )
        layouts = self.query_layout, self.key_layout, self.value_layout, self.output_layout
        words = [
            f"attention {q}",
            f"keys {k}" * (k != q),
            f"values {v}" * (v != k),
            f"mask {mask}" if mask else "causal" * self.is_causal,
            dtype_name(self.dtype).short,
            layouts[0] if len(set(layouts)) == 1 else "/".join(layouts),
            "fwd" if self.direction == "forward" else "bwd",
        ]
        return " ".join(filter(None, words))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the forward pass in torch."""
        settings: dict[str, Any] = {"scale": self.scale, "enable_gqa": q.shape[1] != k.shape[1]}
        if q.is_meta:
            # On meta tensors, torch writes a causal mask in a form that `fuse-attention` misses.
            mask = whole_mask(q, k, mask, self.is_causal)
            return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, mask, **settings)[0]  # type: ignore[no-any-return]
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=self.is_causal, **settings
        )

    def module(self) -> torch.nn.Module:
        return _Attention(self)

    def baseline(self, *args: Tensor) -> Callable[[], object]:
        if self.direction == "forward":
            return lambda: self.attend(*args)
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in args[1:4]]
            y = self.attend(*leaves, *args[5:])
        return lambda: torch.autograd.grad(y, leaves, args[0], retain_graph=True)

    def sample_args(self, seed: int = 0) -> tuple[Tensor, ...]:
        """Return random arguments, except that a backward pass gets the true forward result `y`."""
        args = super().sample_args(seed)
        if self.direction == "backward":
            args[4].copy_(self.attend(*(tensor.float() for tensor in (*args[1:4], *args[5:]))))
        return args

    def to_json(self) -> dict[str, Any]:
        derived = {"dtype": dtype_name(self.dtype), "output_shape": list(self.output_shape)}
        return self._fields_as_json("attention") | derived


class _Attention(torch.nn.Module):
    def __init__(self, signature: AttentionSignature) -> None:
        super().__init__()
        self.signature = signature

    def forward(self, *args: Tensor) -> Any:
        signature = self.signature
        if signature.direction == "forward":
            return signature.attend(*args)
        mask, scale = next(iter(args[5:]), None), scale_of(args[1], signature.scale)
        return tuple(BACKWARD(*args[:5], mask, signature.is_causal, scale))


def _layout(field: str, layout: AnyLayout) -> str:
    spelled = "".join(map(str, layout or AXES)).upper().translate(str.maketrans("0123", AXES))
    if sorted(spelled) != sorted(AXES):
        raise InvalidValueError(f"{field} {layout!r} must be an order of {AXES}, such as BSHD")
    return spelled
