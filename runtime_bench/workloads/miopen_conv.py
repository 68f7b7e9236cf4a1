"""Parses the flags of MIOpenDriver's `conv` into signatures."""

from collections.abc import Sequence

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.conv import DIRECTIONS, ConvSignature, check_groups
from stridewise.runtime_bench.workloads.miopen_flags import Flags
from stridewise.runtime_bench.workloads.outcome import Found, SkipOp, quoted

DTYPES = {"conv": "float32", "convfp16": "float16", "convbfp16": "bfloat16", "convint8": "int8"}

# The letters of a flag's depth, height and width forms.
_PER_AXIS = {
    "in": "!HW",
    "fil": "@yx",
    "conv_stride": "#uv",
    "pad": "$pq",
    "dilation": "^lj",
    "trans_output_pad": "%YX",
}
_PROBLEM = {
    "spatial_dim": "_",
    "batchsize": "n",
    "in_channels": "c",
    "out_channels": "k",
    "group_count": "g",
    "mode": "m",
    "pad_mode": "z",
    "pad_val": "r",
    "bias": "b",
    "forw": "F",
    "in_layout": "I",
    "fil_layout": "f",
    "out_layout": "O",
    "tensor_vect": "Z",
    "vector_length": "L",
    "in_cast_type": "U",
    "wei_cast_type": "R",
    "out_cast_type": "T",
    # This flag is ignored: it can only permit less precision than the full f32 that we compute in.
    "math_type": "M",
}
_RUN_CONTROL = {
    "iter": "i",
    "time": "t",
    "wall": "w",
    "verify": "V",
    "verification_cache": "C",
    "search": "s",
    "solution": "S",
    "printconv": "P",
    "dump_output": "o",
    "in_data": "d",
    "weights": "e",
    "in_bias": "a",
    "dout_data": "D",
    "gpualloc": "G",
    "init_output_nan": "N",
    "tuning_policy": "&",
    "gpubuffer_check": "~",
    "use_hip_graph": "J",
}
LETTERS = {
    **_PROBLEM,
    **_RUN_CONTROL,
    **{
        f"{stem}_{axis}": letter
        for stem, letters in _PER_AXIS.items()
        for axis, letter in zip("dhw", letters)
    },
}

_CASTS = {"-1": None, "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# For a command with no -F, the name of the logged call implies its value.
_CALLS = {"backwardweights": 4, "backwarddata": 2, "forward": 1}


def parse_conv(base: str, words: Sequence[str], logged_call: str | None) -> Found:
    """Parse a `conv` command into a signature for each direction that it asks for.

    If MIOpen's logger wrote the line, `logged_call` is the lower-case name before the command.
    """
    flags = Flags(words, LETTERS)
    rank = flags.integer("spatial_dim", 2)
    if rank not in (2, 3):
        raise InvalidValueError(
            f"--spatial_dim must be 2 or 3, got {rank}; write 1-D as 2-D with -H 1 -y 1"
        )

    def per_axis(stem: str, default: int, least: int) -> list[int]:
        return [flags.integer(f"{stem}_{axis}", default, least) for axis in "dhw"[-rank:]]

    transposed = flags.choice("mode", ("conv", "trans")) == "trans"
    groups = max(flags.integer("group_count", 1), 1)
    channels, filters = flags.integer("in_channels", 3, 1), flags.integer("out_channels", 32, 1)
    if transposed and logged_call and groups > 1:
        filters *= groups
        flags.warnings.append(
            "MIOpen logs the -k of a transposed convolution per group, so it was multiplied by -g"
        )
    check_groups(groups, channels, filters)
    sizes, window = per_axis("in", 32, 1), per_axis("fil", 3, 1)
    stride, dilation = per_axis("conv_stride", 1, 1), per_axis("dilation", 1, 1)
    padding = per_axis("pad", 0, 0)
    pad_mode = flags.choice("pad_mode", ("default", "same", "valid"))
    if pad_mode != "default" and not transposed and 1 in (max(dilation), max(window)):
        padding = [_same(*axis) if pad_mode == "same" else 0 for axis in zip(sizes, window, stride)]
    output_padding = per_axis("trans_output_pad", 0, 0) if transposed else [0] * rank
    if any(extra >= step for extra, step in zip(output_padding, stride)):
        raise InvalidValueError(
            f"output padding {tuple(output_padding)} must be below the stride {tuple(stride)}"
        )
    _check_storage(flags, base)
    directions = _directions(flags, logged_call or "")
    if base == "convint8" and not (directions := [d for d in directions if d == "forward"]):
        raise SkipOp(base, "an int8 convolution has no gradients")
    weights = (channels, filters // groups) if transposed else (filters, channels // groups)
    signatures = tuple(
        ConvSignature(
            (flags.integer("batchsize", 100, 0), channels, *sizes),
            (*weights, *window),
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            bias=flags.integer("bias", 0) != 0,
            transposed=transposed,
            output_padding=output_padding,
            dtype=DTYPES[base],
            input_layout=_layout(flags, "in_layout", rank, groups),
            weight_layout=_layout(flags, "fil_layout", rank, groups),
            output_layout=_layout(flags, "out_layout", rank, groups),
            direction=direction,
        )
        for direction in directions
    )
    return Found(signatures, warnings=tuple(flags.warnings))


def _same(size: int, window: int, stride: int) -> int:
    """Return MIOpen's "same" padding. Unlike torch, it rounds down and pads both sides alike."""
    return max(window - (size % stride or stride), 0) // 2


def _directions(flags: Flags, logged_call: str) -> list[str]:
    if "backwardbias" in logged_call:
        raise SkipOp("conv", "the bias gradient is not implemented")
    implied = next((bit for call, bit in _CALLS.items() if call in logged_call), 0)
    mask = flags.integer("forw", implied) or 7
    if not 0 < mask <= 7:
        raise InvalidValueError(
            f"{flags.spelling('forw')} must be 0 to 7, a sum of 1 (forward), 2 (input gradient) "
            f"and 4 (weight gradient); got {mask}"
        )
    return [direction for bit, direction in enumerate(DIRECTIONS) if mask >> bit & 1]


def _check_storage(flags: Flags, base: str) -> None:
    if flags.integer("tensor_vect", 0) or flags.integer("vector_length", 1) != 1:
        raise SkipOp(base, "channel-vectorised layouts are not implemented")
    for name in ("in_cast_type", "wei_cast_type", "out_cast_type"):
        cast = flags.choice(name, (*_CASTS, "fp8", "bf8"))
        if _CASTS.get(cast, cast) not in (None, DTYPES[base]):
            raise SkipOp(base, f"a cast to {cast} is not implemented")


def _layout(flags: Flags, name: str, rank: int, groups: int) -> str | None:
    if name not in flags:
        return None
    given = flags.text(name, "")
    if given.upper() in ("NCHWC4", "NCHWC8", "CHWNC4", "CHWNC8"):
        raise SkipOp("conv", "channel-vectorised layouts are not implemented")
    # rocMLIR numbers the spatial axes, and names the groups as an axis of their own.
    layout = given.upper().translate(str.maketrans("012"[:rank], "DHW"[-rank:]))
    if layout.count("G") == 1:
        grouped = ("GN", "GK") if name == "fil_layout" else ("GC", "GK")
        if groups > 1 and not any(pair in layout for pair in grouped):
            raise SkipOp("conv", "layouts that part groups from channels are not implemented")
        layout = layout.replace("G", "")
        if name == "out_layout":
            layout = layout.replace("K", "C")
    if rank == 2 and sorted(layout) == sorted("NCDHW"):
        raise InvalidValueError(f"{flags.spelling(name)} {quoted(given)} needs --spatial_dim 3")
    return layout
