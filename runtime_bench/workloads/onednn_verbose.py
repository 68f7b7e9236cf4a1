"""Reads the lines of an ONEDNN_VERBOSE log."""

import re
from collections.abc import Sequence

from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.workloads.onednn_descriptor import DescriptorContext, parse_descriptor
from stridewise.runtime_bench.workloads.outcome import (
    Broken,
    Outcome,
    Unimplemented,
    parser,
    quoted,
)

_MARKER = re.compile(r"(?:onednn|dnnl|mkldnn)_verbose,", re.IGNORECASE)
# The version, the timestamp and the component each appear only in some logs.
_EXECUTION = re.compile(r"(?:v\d+,)?(?:[\d.]+,)?(?:primitive,)?exec(?::\w+)?,", re.IGNORECASE)
# A tensor is `src:f32:a:blocked:acdb::f0`, or `src_f32::blocked:acdb:f0` in older logs.
_TENSOR = re.compile(r"(?<!\S)(?:diff_)?(src|wei|bia|dst)[:_](\w+):\w*:\w*:(\w*)")
# Before release 1.0 it is `fsrc:nChw8c`, with no type, and no engine precedes the primitive.
_OLDEST_TENSOR = re.compile(r"(?<!\S)f(src|wei|bia|dst):(\w+)")
_ENGINES = ("cpu", "gpu")
_ATTRIBUTES = re.compile(r"post.ops|scale|zero.points")
_DIRECTIONS = {
    "forward_training": "forward",
    "forward_inference": "forward",
    "backward_data": "input_grad",
    "backward_weights": "weight_grad",
}


def read_line(line: str) -> Sequence[Outcome] | None:
    """Return the outcomes of a log line, or None if oneDNN did not write it.

    A line of oneDNN's that does not report running a primitive has no outcomes.
    """
    marker = _MARKER.search(line) if "_verbose," in line.lower() else None
    if not marker:
        return None
    execution = _EXECUTION.match(line, marker.end())
    if not execution:
        return ()
    # The fields are primitive, kernel, direction, tensors, attributes (not in old logs), algorithm,
    # problem and time.
    fields = line[execution.end() :].lower().split(",")
    fields = fields[1:] if fields[0].startswith(_ENGINES) else fields
    if len(fields) > 1 and fields[0] not in ("convolution", "deconvolution"):
        return [Unimplemented(fields[0])]
    if len(fields) > 4 and fields[4].startswith("alg:"):
        fields.insert(4, "")
    if len(fields) < 8:
        return [Broken("the oneDNN line is cut off: it should end in a descriptor and a time")]
    return [_parse(fields[0], fields[1], fields[2], fields[3], fields[4], fields[6])]


@parser
def _parse(
    primitive: str, kernel: str, kind: str, tensors: str, attributes: str, descriptor: str
) -> Outcome:
    if kind not in _DIRECTIONS:
        raise InvalidValueError(f"unknown direction {quoted(kind)}")
    dtypes, tags = {}, {}
    for name, dtype, tag in reversed(_TENSOR.findall(tensors)):
        dtypes[name], tags[name] = dtype, tag
    for name, tag in _OLDEST_TENSOR.findall(tensors):
        kernel_type = (
            "s8" if re.search("int8|s8", kernel) else "bf16" if "bf16" in kernel else "f32"
        )
        dtypes[name], tags[name] = "undef" if tag == "undef" else kernel_type, tag
    if not tags.keys() >= {"src", "wei", "dst"}:
        raise InvalidValueError(f"expected src, wei and dst in {quoted(tensors)}")
    context = DescriptorContext(
        transposed=primitive == "deconvolution",
        direction=_DIRECTIONS[kind],
        bias=dtypes.pop("bia", "undef") != "undef",
        dtypes=(dtypes["src"], dtypes["wei"], dtypes["dst"]),
        tags=(tags["src"], tags["wei"], tags["dst"]),
        has_attributes=bool(_ATTRIBUTES.search(attributes)),
    )
    return parse_descriptor(descriptor.strip(), context)
