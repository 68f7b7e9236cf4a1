"""Rebuilds signatures from the JSON that bundles and profiles hold."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from stridewise.errors import FileFormatError
from stridewise.passes.signatures.attention import AttentionSignature
from stridewise.passes.signatures.batch_norm import BatchNormSignature
from stridewise.passes.signatures.conv import ConvSignature
from stridewise.passes.signatures.group_norm import GroupNormSignature
from stridewise.passes.signatures.layer_norm import LayerNormSignature
from stridewise.passes.signatures.matmul import MatmulSignature
from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.passes.signatures.signature import Signature

_KINDS: dict[str, Any] = {
    "conv": ConvSignature,
    "layer_norm": LayerNormSignature,
    "batch_norm": BatchNormSignature,
    "group_norm": GroupNormSignature,
    "attention": AttentionSignature,
    "matmul": MatmulSignature,
    "reorder": ReorderSignature,
}
OPS = tuple(_KINDS)


def signature_from_json(described: Mapping[str, Any]) -> Signature:
    """Return the signature that `to_json` described, or raise `FileFormatError`."""
    try:
        kind = _KINDS[described["op"]]
        names = {field.name for field in dataclasses.fields(kind)}
        signature: Signature = kind(**{name: described[name] for name in names & set(described)})
    except (KeyError, TypeError) as error:
        raise FileFormatError(f"this release cannot read a stored signature: {error}") from None
    return signature
