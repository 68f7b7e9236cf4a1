"""The columns of a convolution in a shape table."""

from collections.abc import Sequence

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.conv import DIRECTIONS, ConvSignature, check_groups
from stridewise.runtime_bench.workloads.outcome import SkipOp, quoted
from stridewise.runtime_bench.workloads.table_row import InputRow, normalized

_AXES = ("depth", "height", "width")
_PER_AXIS = {
    "stride": ("stride", "strides"),
    "padding": ("padding", "pad"),
    "dilation": ("dilation", "dilations"),
    "output_padding": ("output_padding", "output_pad"),
}
# Each column maps to its aliases.
COLUMNS: dict[str, tuple[str, ...]] = {
    "batch": ("n", "batch size"),
    "in_channels": ("c", "channels", "input channels"),
    "out_channels": ("k", "num filter", "num filters", "output channels"),
    **{axis: (axis[0], f"ifmap {axis}", f"input {axis}", f"in {axis[0]}") for axis in _AXES},
    **{
        f"filter_{axis}": (*short, f"filter {axis[0]}", f"kernel {axis}", f"kernel {axis[0]}")
        for axis, short in zip(_AXES, ("", "r", "s"))
    },
    "kernel": ("kernel size", "filter size"),
    **_PER_AXIS,
    **{
        f"{column}_{axis[0]}": tuple(name + end for name in names for end in (axis[0], axis))
        for column, names in _PER_AXIS.items()
        for axis in _AXES
    },
    "groups": ("g",),
    **dict.fromkeys(("transposed", "bias", "dtype", "direction"), ()),
    **dict.fromkeys(("layout", "input_layout", "weight_layout", "output_layout"), ()),
}
# A table needs one column from each of these groups.
REQUIRED = (("in_channels",), ("out_channels",), ("height",), ("filter_height", "kernel"))

_TRANSPOSED_OPS = ("convtranspose", "deconv", "deconvolution", "transposedconv")
OPS = tuple(
    name + rank
    for name in ("conv", "convolution", *_TRANSPOSED_OPS)
    for rank in ("", "1d", "2d", "3d")
)

DTYPES = {
    **dict.fromkeys(("float32", "f32", "fp32", "float"), "float32"),
    **dict.fromkeys(("float16", "f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16", "bfp16"), "bfloat16"),
    **dict.fromkeys(("int8", "i8", "s8"), "int8"),
}
_OTHER_DTYPES = ("int", "uint", "u8", "float8", "fp8", "bf8", "float64", "f64", "fp64")
_DIRECTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("forward", "fwd"), ("forward",)),
    **dict.fromkeys(("inputgrad", "backwarddata", "dgrad", "dx"), ("input_grad",)),
    **dict.fromkeys(("weightgrad", "backwardweights", "wgrad", "wrw", "dw"), ("weight_grad",)),
    "all": DIRECTIONS,
}


def parse_conv(op: str, row: InputRow) -> tuple[ConvSignature, ...]:
    """Parse a row into a convolution for each direction that it asks for."""
    dtype = _dtype(row)
    axes: Sequence[str] = _AXES if "depth" in row.cells else _AXES[1:]
    if "depth" not in axes and (op.endswith("3d") or row.integer("filter_depth", 1, least=0) > 1):
        raise InvalidValueError("a 3-D convolution needs a depth")
    if op.endswith("1d"):
        if "width" in row.cells and "height" in row.cells:
            raise InvalidValueError("a 1-D convolution takes a height or a width, not both")
        axes = ("width",) if "width" in row.cells else ("height",)
    height = row.integer("height") if "height" in axes else None
    sizes = [row.integer(axis, height) for axis in axes]
    kernel = row.per_axis("kernel", len(axes), 1)
    if kernel is None:
        kernel = [row.integer("filter_height" if "height" in axes else "filter_width")] * len(axes)
    window = [row.integer(f"filter_{axis}", size) for axis, size in zip(axes, kernel)]
    stride, dilation = _per_axis(row, "stride", axes, 1), _per_axis(row, "dilation", axes, 1)
    channels, filters = row.integer("in_channels"), row.integer("out_channels")
    groups = row.integer("groups", 1)
    check_groups(groups, channels, filters)
    transposed = row.boolean("transposed") or op.startswith(_TRANSPOSED_OPS)
    weights = (channels, filters // groups) if transposed else (filters, channels // groups)
    padding: Sequence[int | tuple[int, int]]
    if (mode := row.cells.get("padding", "").lower()) == "valid":
        padding = [0] * len(axes)
    elif mode == "same" and not transposed:
        padding = [_same(*axis) for axis in zip(sizes, window, stride, dilation)]
    else:
        padding = _per_axis(row, "padding", axes, 0)
    return tuple(
        ConvSignature(
            (row.integer("batch", 1, least=0), channels, *sizes),
            (*weights, *window),
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            bias=row.boolean("bias"),
            transposed=transposed,
            output_padding=_per_axis(row, "output_padding", axes, 0),
            dtype=dtype,
            layout=row.cells.get("layout"),
            input_layout=row.cells.get("input_layout"),
            weight_layout=row.cells.get("weight_layout"),
            output_layout=row.cells.get("output_layout"),
            direction=direction,
        )
        for direction in row.choice("direction", _DIRECTIONS, ("forward",))
    )


def _dtype(row: InputRow) -> str:
    text = row.cells.get("dtype", "float32")
    name = normalized(text).removeprefix("torch")
    if name in DTYPES:
        return DTYPES[name]
    if name.startswith((*_OTHER_DTYPES, "double")):
        raise SkipOp("conv", f"{name} is not implemented; only f32, f16, bf16 and int8")
    raise InvalidValueError(f"dtype must be float32, float16, bfloat16 or int8, got {quoted(text)}")


def _per_axis(row: InputRow, column: str, axes: Sequence[str], default: int) -> list[int]:
    """Return a column's value for each axis. A column such as stride_h overrides the common one."""
    common = row.per_axis(column, len(axes), default) or [default] * len(axes)
    return [row.integer(f"{column}_{axis[0]}", value, default) for axis, value in zip(axes, common)]


def _same(size: int, window: int, stride: int, dilation: int) -> tuple[int, int]:
    """Return the "same" padding before and after an axis, as torch and TensorFlow define it.

    The output is size / stride rounded up, and an odd element of padding goes last.
    """
    total = max((window - 1) * dilation + 1 - (size % stride or stride), 0)
    return total // 2, total - total // 2
