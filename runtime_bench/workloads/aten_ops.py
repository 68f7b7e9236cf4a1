"""Turns the ATen calls that we support into signatures."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stridewise.core.permutation import Permutation
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.attention import AttentionSignature
from stridewise.passes.signatures.attention_math import TOKENS_FIRST
from stridewise.passes.signatures.batch_norm import BatchNormSignature
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.passes.signatures.group_norm import GroupNormSignature
from stridewise.passes.signatures.layer_norm import LayerNormSignature
from stridewise.passes.signatures.matmul import MatmulSignature
from stridewise.passes.signatures.signature import Signature
from stridewise.runtime_bench.workloads.aten import COLUMNS, Call, TraceOperand
from stridewise.runtime_bench.workloads.outcome import Found, Outcome, Unimplemented, parser

_GRADIENT = ("grad_output", "grad_out", "grad_out_")


@parser
def read_call(name: str, *columns: str) -> Outcome:
    """Return the outcome of a call of the op `name`, given the text of each of `COLUMNS`."""
    if not (read := _READERS.get(name)):
        return Unimplemented(name)
    if len(columns) != len(COLUMNS):
        raise InvalidValueError(f"{name} takes four quoted lists: {', '.join(COLUMNS)}")
    call = Call(name, columns)
    return Found(tuple(read(call)), warnings=tuple(call.warnings))


def _direction(call: Call) -> str:
    return "backward" if "backward" in call.name else "forward"


def _output_order(call: Call, like: Permutation) -> Permutation:
    return call.tensor(*_GRADIENT).order if _direction(call) == "backward" else like


def _convolution(call: Call) -> list[Signature]:
    w = call.tensor("weight")
    x, rank = call.tensor("input").with_rank(len(w.shape)), len(w.shape)
    last = x.is_channels_last or w.is_channels_last
    usual = Permutation.channels_last(rank) if last else Permutation.identity(rank)

    def per_axis(name: str, default: int | None = None) -> Any:
        given = call.value(name) if default is None else call.get(name) or default
        return given[0] if isinstance(given, list) and len(given) == 1 else given

    transposed = call.get("transposed") or False
    signature = partial(
        ConvSignature,
        x.shape,
        w.shape,
        stride=per_axis("stride"),
        padding=per_axis("padding"),
        dilation=per_axis("dilation"),
        groups=call.value("groups"),
        transposed=transposed,
        output_padding=per_axis("output_padding", 0) if transposed else 0,
        dtype=call.dtype(x, w),
        input_layout=x.order,
        weight_layout=w.order,
        output_layout=_output_order(call, usual),
    )
    if _direction(call) == "forward":
        return [signature(bias=isinstance(call.get("bias"), TraceOperand))]
    mask = call.value("output_mask")
    wanted = zip(("input_grad", "weight_grad"), mask if isinstance(mask, list) else ())
    if not (found := [signature(direction=each) for each, needed in wanted if needed]):
        raise call.skip("the bias gradient alone is not implemented")
    return [*found]


def _matmul(call: Call) -> list[Signature]:
    adds = call.name == "aten::addmm"
    left, right = call.tensor("mat1" if adds else "self"), call.tensor("mat2")
    if adds:
        bias = call.tensor("self").with_rank(2)
        has_one_row = bias.shape[0] == 1 or not bias.strides[0]
        by_column = bias.shape[1:] == right.shape[1:] and has_one_row
        if not by_column or (call.get("alpha"), call.get("beta")) != (1, 1):
            raise call.skip("only a bias for each column, unscaled, is implemented")
    layouts: dict[str, Any] = {"input_layout": left.order, "other_layout": right.order}
    dtype = call.dtype(left, right)
    return [MatmulSignature(left.shape, right.shape, bias=adds, dtype=dtype, **layouts)]


def _linear(call: Call) -> list[Signature]:
    x, w = call.tensor("input").with_rank(2), call.tensor("weight").with_rank(2)
    rows, bias = math.prod(x.shape[:-1]), isinstance(call.get("bias"), TraceOperand)
    layouts: dict[str, Any] = {"input_layout": x.order if len(x.shape) == 2 else None}
    layouts["other_layout"] = Permutation.of_strides(w.shape[::-1], w.strides[::-1])
    shapes = (rows, x.shape[-1]), w.shape[::-1]
    return [MatmulSignature(*shapes, bias=bias, dtype=call.dtype(x, w), **layouts)]


def _attention(call: Call) -> list[Signature]:
    q, k, v = tensors = [call.tensor(name).with_rank(4) for name in ("query", "key", "value")]
    if len(q.shape) > 4:
        raise call.skip("more than two axes before the sequence are not implemented")
    mask, causal = call.get("attn_mask", "attn_bias"), call.get("is_causal") or False
    if not isinstance(mask, TraceOperand | None) or (mask and causal):
        raise call.skip("a mask beside a causal one is not implemented")
    if call.get("dropout_p"):
        call.warnings.append("attention's dropout is left out of the cases")

    def order(tensor: TraceOperand) -> Permutation:
        return Permutation.of_strides(tensor.shape, tensor.strides)

    output = TOKENS_FIRST if "efficient" in call.name else order(q)
    signature = AttentionSignature(
        *(tensor.shape for tensor in tensors),
        mask_shape=mask and [n if step else 1 for n, step in zip(mask.shape, mask.strides)],
        is_causal=causal,
        scale=call.get("scale"),
        dtype=call.dtype(q, k, v),
        query_layout=order(q),
        key_layout=order(k),
        value_layout=order(v),
        output_layout=order(call.tensor(*_GRADIENT)) if "backward" in call.name else output,
        direction=_direction(call),
    )
    return [signature]


def _norm_fields(call: Call, keeps_order: bool = True) -> dict[str, Any]:
    x = call.tensor("input")
    usual = x.order if keeps_order else Permutation.identity(len(x.shape))
    return {
        "input_shape": x.shape,
        # Some backward ops take no epsilon, and do not depend on it.
        "eps": call.get("eps", "epsilon") or 1e-5,
        "dtype": call.dtype(x),
        "input_layout": x.order,
        "output_layout": _output_order(call, usual),
        "direction": _direction(call),
    }


def _layer_norm(call: Call) -> list[Signature]:
    weight, bias = (isinstance(call.get(name), TraceOperand) for name in ("weight", "bias"))
    fields = _norm_fields(call, keeps_order=False)
    fields |= {"elementwise_affine": weight, "bias": bias}
    return [LayerNormSignature(normalized_shape=call.value("normalized_shape"), **fields)]


def _batch_norm(call: Call) -> list[Signature]:
    fields, mode = _norm_fields(call), call.get("training", "train")
    if fields["direction"] == "backward":
        if mode is False:
            reason = "the gradients of a batch norm that is not training are not implemented"
            raise call.skip(reason)
        return [BatchNormSignature(**fields)]
    training = "no_training" not in call.name and call.value("training")
    tracks = isinstance(call.get("running_mean"), TraceOperand)
    return [BatchNormSignature(training=training, track_running_stats=tracks, **fields)]


def _group_norm(call: Call) -> list[Signature]:
    return [GroupNormSignature(groups=call.value("group", "num_groups"), **_norm_fields(call))]


def _named(
    read: Callable[[Call], Sequence[Signature]], names: str, ends: Sequence[str] = ("",)
) -> dict[str, Callable[[Call], Sequence[Signature]]]:
    return {f"aten::{name}{end}": read for name in names.split() for end in ends}


_BOTH = ("", "_backward")
_FUSED = "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention"
# These ops do the work, in the dtypes that autocast chose. A trace counts only them.
TRACED = {
    **_named(_convolution, "convolution", _BOTH),
    **_named(_convolution, "_convolution"),
    **_named(_matmul, "mm bmm addmm"),
    **_named(_attention, " ".join(f"_scaled_dot_product_{n}" for n in _FUSED.split()), _BOTH),
    **_named(_attention, "_scaled_dot_product_attention_math"),
    **_named(_layer_norm, "native_layer_norm", _BOTH),
    **_named(_batch_norm, "native_batch_norm cudnn_batch_norm miopen_batch_norm", _BOTH),
    **_named(_batch_norm, "_native_batch_norm_legit_no_training"),
    **_named(_group_norm, "native_group_norm", _BOTH),
}
# These related ops have no signature, so a trace reports them as skipped.
UNIMPLEMENTED = {
    f"aten::{name}" for name in ("baddbmm", "addbmm", "_fused_rms_norm", "_scaled_mm", "_int_mm")
}
_READERS = {
    **TRACED,
    **_named(_convolution, "conv1d conv2d conv3d"),
    **_named(_linear, "linear"),
    **_named(_attention, "scaled_dot_product_attention"),
    **_named(_layer_norm, "layer_norm"),
    **_named(_batch_norm, "batch_norm"),
    **_named(_group_norm, "group_norm"),
}
