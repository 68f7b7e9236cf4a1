"""Writes a signature as a MIOpenDriver command."""

from stridewise.core.layout import LOGICAL_ORDER
from stridewise.core.permutation import Permutation
from stridewise.passes.signatures.batch_norm import BatchNormSignature
from stridewise.passes.signatures.conv import DIRECTIONS, ConvSignature
from stridewise.passes.signatures.layer_norm import LayerNormSignature
from stridewise.passes.signatures.matmul import MatmulSignature
from stridewise.passes.signatures.signature import Signature
from stridewise.passes.signatures.tensors import dtype_name
from stridewise.runtime_bench.workloads import miopen
from stridewise.runtime_bench.workloads.miopen_conv import DTYPES, LETTERS
from stridewise.runtime_bench.workloads.miopen_ops import SUFFIXES
from stridewise.runtime_bench.workloads.outcome import Found

_BASES = {dtype: base for base, dtype in DTYPES.items()}


def driver_command(signature: Signature) -> tuple[str, ...] | None:
    """Return the words, from the base argument on, that read back as exactly this signature.

    Return None for what the grammar cannot say, such as a 1-D convolution, padding whose sides
    differ, or output padding that is not below the stride.
    """
    if not isinstance(signature, ConvSignature):
        words = _nearest_command(signature).split()
        read = words and miopen.read_words(words)
        return tuple(words) if isinstance(read, Found) and read.signatures == (signature,) else None
    conv, rank = signature, len(signature.stride)
    if (
        rank == 1
        or conv.unsigned_input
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
    flags = [word for name, value in values.items() for word in (_flag(name), str(value))]
    return (_BASES[dtype_name(conv.dtype)], *flags)


def _nearest_command(op: Signature) -> str:
    """Return the closest command for a norm or a matmul, or "" for any other op.

    It leaves out what has no flag, such as an output layout of its own.
    """
    suffix = SUFFIXES.get(op.arguments[0].dtype)
    if isinstance(op, LayerNormSignature):
        usual = op.arguments[0].permutation == Permutation.identity(len(op.input_shape))
        tensor = "x".join(map(str, op.input_shape)) + ("" if usual else f",{op.input_layout}")
        return (
            f"layernorm{suffix} -X {tensor} -o {op.reduced_axes[0]} -e {op.eps!r} "
            f"-m {op.elementwise_affine:d} -F {1 if op.direction == 'forward' else 2}"
        )
    if isinstance(op, BatchNormSignature):
        batch, channels, *sizes = op.input_shape
        depth, height, width = [0, *(sizes or [1, 1])][-3:] if len(sizes) != 1 else (0, 0, 0)
        forward = 0 if op.direction == "backward" else 1 if op.training else 2
        return (
            f"bnorm{suffix} -n {batch} -c {channels} -D {depth} -H {height} -W {width} "
            f"-F {forward} -b {not forward:d} -r {op.track_running_stats:d} "
            + (f"-m 1 -L {op.input_layout}" if sizes else "-m 0")
        )
    if isinstance(op, MatmulSignature) and suffix is not None:
        batch, m, k = (1, *op.input_shape)[-3:]
        a, b, c = (s.order[-1] < s.order[-2] for s in (*op.arguments[:2], *op.results))
        return (
            f"gemm{suffix} -b {batch} -m {m} -k {k} -n {op.other_shape[-1]} "
            f"-u {a ^ c:d} -v {b ^ c:d} -C {c:d}"
        )
    return ""


def _per_axis(stem: str, sizes: tuple[object, ...]) -> dict[str, object]:
    return {f"{stem}_{axis}": size for axis, size in zip("dhw"[-len(sizes) :], sizes)}


def _flag(name: str) -> str:
    """Return a flag's short form, or its long one where a shell would need quotes, as for -$."""
    return f"-{LETTERS[name]}" if LETTERS[name].isalpha() else f"--{name}"
