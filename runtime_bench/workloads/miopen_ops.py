"""Parses the flags of MIOpenDriver's `layernorm`, `bnorm` and `gemm` into signatures."""

import math
import re
from collections.abc import Sequence

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.batch_norm import BatchNormSignature
from stridewise.passes.signatures.layer_norm import LayerNormSignature
from stridewise.passes.signatures.matmul import MatmulSignature
from stridewise.runtime_bench.workloads.limits import bounded_integer
from stridewise.runtime_bench.workloads.miopen_flags import Flags
from stridewise.runtime_bench.workloads.outcome import Found, SkipOp, quoted

SUFFIXES = {"float32": "", "float16": "fp16", "bfloat16": "bfp16"}

_RUN_CONTROL = {"iter": "i", "verify": "V", "time": "t", "wall": "w"}
_LAYER_NORM = {"input": "X", "normalized_dim": "o", "eps": "e", "mode": "m", "forw": "F"}
_BATCH_NORM = {
    "batchsize": "n",
    "in_channels": "c",
    "in_d": "D",
    "in_h": "H",
    "in_w": "W",
    "layout": "L",
    "mode": "m",
    "forw": "F",
    "back": "b",
    "save": "s",
    "run": "r",
    "alpha": "A",
    "beta": "B",
    "printconv": "P",
    "inverse_variance": "I",
    "activ_mode": "f",
    "activ_alpha": "x",
    "activ_beta": "y",
    "activ_gamma": "z",
}
_GEMM = {
    "a_h": "m",
    "a_w": "k",
    "b_w": "n",
    "batch_count": "b",
    "transa": "u",
    "transb": "v",
    "iscolmajor": "C",
    "alpha": "A",
    "beta": "B",
    "forw": "F",
}


def parse_layer_norm(base: str, words: Sequence[str], logged_call: str | None) -> Found:
    """Parse a `layernorm` command into a signature for each direction that it asks for."""
    flags = Flags(words, _LAYER_NORM | _RUN_CONTROL)
    sizes, _, layout = flags.text("input", "100x3x32x32").partition(",")
    if not re.fullmatch(r"[0-9]+(x[0-9]+)*", sizes):
        raise InvalidValueError(f"-X (--input) must be sizes such as 8x64, got {quoted(sizes)}")
    shape = [bounded_integer("-X (--input)", size) for size in sizes.split("x")]
    if layout[:1].isdigit():
        raise SkipOp(base, "explicit strides are not implemented")
    first = flags.integer("normalized_dim", 3, least=0)
    if first >= len(shape):
        raise InvalidValueError(f"-o (--normalized_dim) is {first}, but -X has {len(shape)} axes")
    if flags.integer("forw", 1) in (4, 8):
        reason = "BOO's -F 4 and 8, one gradient alone, are not implemented; -F 2 has all"
        raise SkipOp(base, reason)
    directions = (("forward", "backward"), ("forward",), ("backward",))
    # fusilli gives the type where MIOpen has its timing switch.
    typed = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}.get(flags.text("time", ""))
    signatures = tuple(
        LayerNormSignature(
            shape,
            shape[first:],
            eps=_number(flags, "eps", 1e-5),
            elementwise_affine=bool(_option(flags, "mode", 0, 2)),
            dtype=typed or _dtype(base),
            layout=layout or None,
            direction=direction,
        )
        for direction in directions[_option(flags, "forw", 1, 3)]
    )
    return Found(signatures, warnings=tuple(flags.warnings))


def parse_batch_norm(base: str, words: Sequence[str], logged_call: str | None) -> Found:
    """Parse a `bnorm` command, spatial or per-activation, into a signature."""
    flags = Flags(words, _BATCH_NORM | _RUN_CONTROL)
    _require_unscaled(flags, base)
    if flags.integer("activ_mode", 0) or flags.integer("inverse_variance", 0):
        raise SkipOp(base, "a fused activation or a given inverse variance is not implemented")
    depth = flags.integer("in_d", 0, least=0)
    shape = [flags.integer("batchsize", 32, 1), flags.integer("in_channels", 3, 1)]
    shape += [depth] * bool(depth) + [flags.integer(name, 32, 1) for name in ("in_h", "in_w")]
    layout = flags.text("layout", "") or None
    if not _option(flags, "mode", 0, 2):
        # In per-activation mode, each position of each channel is a channel of its own.
        if layout and not layout.upper().startswith("N"):
            raise SkipOp(base, "per activation, the batch must be the outermost axis")
        shape, layout = [shape[0], math.prod(shape[1:])], None
    forward = _option(flags, "forw", 0, 3)
    # The versions of MIOpen's logger that swapped -s and -r did not print -I yet.
    swapped = logged_call is not None and "inverse_variance" not in flags
    if swapped and flags.integer("run", 0) != flags.integer("save", 0):
        flags.warnings.append("MIOpen's logger of 2024 swaps -s and -r, so they were swapped back")
    signature = BatchNormSignature(
        shape,
        training=forward != 2,
        track_running_stats=bool(flags.integer("save" if swapped else "run", 0)),
        dtype=_dtype(base),
        layout=layout,
        direction="backward" if flags.integer("back", 0) and not forward else "forward",
    )
    return Found((signature,), warnings=tuple(flags.warnings))


def parse_gemm(base: str, words: Sequence[str], logged_call: str | None) -> Found:
    """Parse a `gemm` command into a matmul signature, with transpositions as layouts."""
    flags = Flags(words, _GEMM | _RUN_CONTROL)
    _require_unscaled(flags, base)
    m, k, n = (flags.integer(name, 256, 1) for name in ("a_h", "a_w", "b_w"))
    count = flags.integer("batch_count", 1, 1)
    batch, orders = ([count], ("012", "021")) if count > 1 else ([], ("01", "10"))
    by_column = _option(flags, "iscolmajor", 0, 2)
    signature = MatmulSignature(
        [*batch, m, k],
        [*batch, k, n],
        dtype=_dtype(base),
        input_layout=orders[by_column ^ _option(flags, "transa", 0, 2)],
        other_layout=orders[by_column ^ _option(flags, "transb", 0, 2)],
        output_layout=orders[by_column],
    )
    return Found((signature,), warnings=tuple(flags.warnings))


PARSERS = {
    **{f"layernorm{suffix}": parse_layer_norm for suffix in SUFFIXES.values()},
    **{f"bnorm{s}": parse_batch_norm for s in (*SUFFIXES.values(), "fp16fp32", "bfp16fp32")},
    **{f"gemm{suffix}": parse_gemm for suffix in SUFFIXES.values()},
}


def _dtype(base: str) -> str:
    return "bfloat16" if "bfp16" in base else "float16" if "fp16" in base else "float32"


def _option(flags: Flags, name: str, default: int, count: int) -> int:
    value = flags.integer(name, default, least=0)
    if value >= count:
        raise InvalidValueError(f"{flags.spelling(name)} must be 0 to {count - 1}, got {value}")
    return value


def _number(flags: Flags, name: str, default: float) -> float:
    text = flags.text(name, str(default))
    try:
        return float(text)
    except ValueError:
        raise InvalidValueError(
            f"{flags.spelling(name)} must be a number, got {quoted(text)}"
        ) from None


def _require_unscaled(flags: Flags, base: str) -> None:
    if (_number(flags, "alpha", 1), _number(flags, "beta", 0)) != (1, 0):
        raise SkipOp(base, "only alpha 1 and beta 0 are implemented")
