"""Reads the calls in cuDNN's API log, and the ConvolutionParams block of torch's errors."""

import re
from collections.abc import Iterable, Iterator

from stridewise.core.permutation import Permutation
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.runtime_bench.workloads import limits
from stridewise.runtime_bench.workloads.lines import Line
from stridewise.runtime_bench.workloads.outcome import Found, Outcome, SkipOp, parser, quoted

_PARAMS = "convolutionparams"
_HEADER = re.compile(rf"function\s+(cudnn\w+)\(\)\s+called|\b({_PARAMS})\b(?![(:&*.])")
_RUNS = re.compile(
    rf"{_PARAMS}|cudnn(backendexecute|convolution(forward|backward\w+|biasactivationforward))"
)
_OTHER_WORK = re.compile(r"cudnn(?!get|find|set|create|destroy)\w*(forward|backward)\w*")
_SECTION = re.compile(
    r"\b(?:d?([xwy])desc|(conv)desc|(c)desc)\s*:\s*type"
    r"|\b(input|output|weight)\s*:\s*(?:tensor|filter)descriptor"
)
# This matches the lines that describe the problem. The others hold addresses and times.
_RELEVANT = re.compile(
    r"desc\s*:|descriptor|dima|stride|pad|dilation|group|format|_data_|mode:|grad_|algorithm"
)
_NOISE = re.compile(r"(?<=descriptor) +(0x)?[0-9a-f]{6,}|0x[0-9a-f]+|\b(alpha|beta)2?:[^\n]*")
_VALUES = r"\s*(?::\s*type=[^;]*;\s*val)?\s*=\s*\[?([ \t]*-?\d+(?:[ \t]*,[ \t]*-?\d+)*)"
_DIRECTIONS = {
    "input_grad": re.compile(r"backward[_ ]?data|grad_input"),
    "weight_grad": re.compile(r"backward[_ ]?filter|grad_weight"),
}
_DTYPES = {"float": "float32", "half": "float16", "bfloat16": "bfloat16"}
_ROLES = {"input": "x", "weight": "w", "output": "y", "c": "conv"}
_MOST_LINES = 400


def starts_call(line: str) -> bool:
    """Return whether a line begins a logged cuDNN call or a ConvolutionParams block."""
    return bool(_HEADER.search(line.lower()))


def with_calls(lines: Iterable[Line]) -> Iterator[tuple[int, str | Outcome]]:
    """Yield the numbered lines, with each cuDNN call's outcome in place of its first line.

    The outcome comes once the call has ended. Other output may come between a call's lines.
    """
    first, function, held = 0, "", list[str]()
    for number, text in lines:
        lower = text.lower()
        header = _HEADER.search(lower) if "cudnn" in lower or _PARAMS in lower else None
        if function and (header or number > first + _MOST_LINES):
            yield first, _parse(function, "\n".join(held))
            function = ""
        if header and _RUNS.fullmatch(name := header[1] or header[2]):
            first, function, held = number, name, [_NOISE.sub("", lower[header.end() :])]
        elif header and _OTHER_WORK.fullmatch(header[1]):
            yield number, SkipOp(header[1], "this call is not implemented").outcome
        else:
            if function and _RELEVANT.search(lower) and (function == _PARAMS or "type=" in lower):
                held.append(_NOISE.sub("", lower))
            yield number, text
    if function:
        yield first, _parse(function, "\n".join(held))


@parser
def _parse(function: str, text: str) -> Outcome:
    if function.endswith("backwardbias"):
        raise SkipOp("conv", "the bias gradient is not implemented")
    sections = _sections(text)
    if function == _PARAMS:
        sections["conv"] = _SECTION.split(text)[0]
    elif function.endswith("execute") and not {"w", "conv"} & sections.keys():
        raise SkipOp(
            "cudnnBackendExecute",
            "the log shows no convolution in it; a trace from torch.profiler has every op's shapes",
        )
    if missing := [name for name in ("x", "w", "conv") if name not in sections]:
        what = {"x": "input", "w": "filter", "conv": "convolution"}[missing[0]]
        raise InvalidValueError(f"the call is cut off: it does not describe its {what}")
    x, w, conv = (sections[name] for name in ("x", "w", "conv"))
    image, weights = _numbers(x, "dimA"), _numbers(w, "dimA")
    if len(image) != len(weights) or len(image) < 3 or 0 in weights:
        raise InvalidValueError(f"the input {image} and the filter {weights} do not fit")
    axes, warnings = len(image) - 2, list[str]()
    if "cudnn_convolution " in conv:
        warnings.append("a flipped filter (CUDNN_CONVOLUTION) is read as a plain one")
    if "activation" in function or "pointwise" in text:
        warnings.append("fused activations and sums are left out of the cases")
    before = _numbers(conv, "padA", "padLowerA", "prePadA", "padding")
    after = _numbers(conv, "padUpperA", "postPadA", "padA", "padding")
    direction = next((d for d, p in _DIRECTIONS.items() if p.search(function + text)), "forward")
    signature = ConvSignature(
        image,
        weights,
        stride=_numbers(conv, "strideA", "stride")[:axes],
        padding=list(zip(before, after))[:axes],
        dilation=_numbers(conv, "dilationA", "dilation")[:axes],
        groups=max(image[1] // weights[1], 1),
        bias="bias" in function,
        dtype=_dtype(x, w, sections.get("y", x)),
        input_layout=_layout(x),
        weight_layout=_layout(w),
        output_layout=_layout(sections.get("y", x)),
        direction=direction,
    )
    if "y" not in sections:
        raise InvalidValueError("the call is cut off: it does not describe its output")
    if (stated := tuple(_numbers(sections["y"], "dimA"))) != signature.output_shape:
        raise InvalidValueError(
            f"the output is {stated}, but the rest gives {signature.output_shape}"
        )
    return Found((signature,), warnings=tuple(warnings))


def _sections(text: str) -> dict[str, str]:
    """Split a call's text into its descriptors, keyed by role: x, w, y and conv.

    In a graph of several ops, only the op that has the filter counts.
    """
    parts = re.split(r"(?=type=cudnn_backend_operation_)", text)
    text, sections = next((part for part in parts if "wdesc" in part), text), dict[str, str]()
    found = list(_SECTION.finditer(text))
    for match, end in zip(found, [*(each.start() for each in found[1:]), len(text)]):
        name = match[match.lastindex or 0]
        sections.setdefault(_ROLES.get(name, name), text[match.end() : end])
    return sections


def _numbers(section: str, *names: str) -> list[int]:
    for name in names:
        if found := re.search(rf"\b{name.lower()}{_VALUES}", section):
            return [limits.bounded_integer(name, n) for n in re.findall(r"-?\d+", found[1])]
    raise InvalidValueError(f"the call is cut off: a descriptor has no {names[0]}")


def _dtype(*sections: str) -> str:
    found = (re.search(r"cudnn_data_(\w+)", section) for section in sections)
    kinds = sorted({each[1] for each in found if each})
    if not kinds:
        raise InvalidValueError("the call is cut off: its tensors have no type")
    if len(kinds) > 1 or kinds[0] not in _DTYPES:
        raise SkipOp("conv", f"{quoted(' with '.join(kinds))} is not implemented")
    return _DTYPES[kinds[0]]


def _layout(section: str) -> Permutation:
    shape = _numbers(section, "dimA")
    if "vect_c" in section:
        raise SkipOp("conv", "channel-vectorised layouts are not implemented")
    if named := re.search(r"cudnn_tensor_(nhwc|nchw)", section):
        permutation = Permutation.channels_last if named[1] == "nhwc" else Permutation.identity
        return permutation(len(shape))
    if len(strides := _numbers(section, "strideA")) != len(shape):
        raise InvalidValueError(f"the strides {strides} do not fit the shape {shape}")
    return Permutation.of_strides(shape, strides)
