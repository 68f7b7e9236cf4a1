"""A signature as a MIOpenDriver command."""

from stridewise.passes.signatures.conv import DIRECTIONS, ConvSignature
from stridewise.passes.signatures.layout import LOGICAL_ORDER
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import dtype_name
from stridewise.runtime_bench.workloads.miopen_conv import DTYPES, LETTERS

_BASES = {dtype: base for base, dtype in DTYPES.items()}


def driver_command(signature: Signature) -> tuple[str, ...] | None:
    """The words, from the base argument on, that read back as exactly this case.

    None for what the grammar cannot say: 1-D, padding whose sides differ, and output padding that
    is not below the stride.
    """
    if not isinstance(signature, ConvSignature):
        return None
    conv, rank = signature, len(signature.stride)
    if (
        rank == 1
        or any(before != after for before, after in conv.sides)
        or any(extra >= step for extra, step in zip(conv.output_padding, conv.stride))
    ):
        return None
    values: dict[str, object] = {"spatial_dim": 3} if rank == 3 else {}
    values |= {"batchsize": conv.input_shape[0], "in_channels": conv.input_shape[1]}
    values |= _per_axis("in", conv.input_shape[2:])
    values["out_channels"] = conv.out_channels
    values |= _per_axis("fil", conv.weight_shape[2:])
    for stem, sizes, default in (
        ("pad", conv.padding, 0),
        ("conv_stride", conv.stride, 1),
        ("dilation", conv.dilation, 1),
        ("trans_output_pad", conv.output_padding, 0),
    ):
        if set(sizes) != {default}:
            values |= _per_axis(stem, sizes)
    for name, value, usual in (
        ("mode", "trans" if conv.transposed else "conv", "conv"),
        ("group_count", conv.groups, 1),
        ("bias", int(conv.bias), 0),
        ("in_layout", conv.input_layout, LOGICAL_ORDER[rank + 2]),
        ("fil_layout", conv.weight_layout, LOGICAL_ORDER[rank + 2]),
        ("out_layout", conv.output_layout, LOGICAL_ORDER[rank + 2]),
    ):
        if value != usual:
            values[name] = value
    values["forw"] = 1 << DIRECTIONS.index(conv.direction)
    words = [word for name, value in values.items() for word in (_flag(name), str(value))]
    return (_BASES[dtype_name(conv.dtype)], *words)


def _per_axis(stem: str, sizes: tuple[object, ...]) -> dict[str, object]:
    return {f"{stem}_{axis}": size for axis, size in zip("dhw"[-len(sizes) :], sizes)}


def _flag(name: str) -> str:
    """The long form where the short one, such as -! or -$, would need quoting in a shell."""
    return f"-{LETTERS[name]}" if LETTERS[name].isalpha() else f"--{name}"
