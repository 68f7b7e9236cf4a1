"""Packs a model's example inputs and float64 results into the bytes that its bundle stores.

The tensors follow one another in the interface's order, each contiguous in logical order.
"""

from collections.abc import Sequence

import torch

from stridewise.core.artifact import Interface
from stridewise.errors import FileFormatError, UnsupportedError
from stridewise.passes.frontend.model import Model
from stridewise.passes.signatures.tensors import torch_dtype


def pack_reference(model: Model, interface: Interface) -> bytes:
    """Run the model in float64 on its examples, and return the inputs and results as bytes."""
    inputs = model.sample_args()
    tensors = list(zip((*inputs, *model.reference(*inputs)), _blanks(interface), strict=True))
    if any(tensor.shape != blank.shape for tensor, blank in tensors):
        raise UnsupportedError("a size that depends on the data is another in float64")
    return b"".join(_bytes_of(blank.copy_(tensor)).numpy().tobytes() for tensor, blank in tensors)


def unpack_reference(
    packed: bytes, interface: Interface
) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """Return the inputs and the results that `pack_reference` stored."""
    tensors = _blanks(interface)
    if sum(tensor.nbytes for tensor in tensors) != len(packed):
        raise FileFormatError("the bundle is damaged: its reference does not fit its interface")
    rest = memoryview(packed)
    for tensor in filter(torch.numel, tensors):
        _bytes_of(tensor).numpy()[:], rest = rest[: tensor.nbytes], rest[tensor.nbytes :]
    return tensors[: len(interface.inputs)], tensors[len(interface.inputs) :]


def _blanks(interface: Interface) -> list[torch.Tensor]:
    inputs, outputs = (
        [torch.empty(spec.shape, dtype=torch_dtype(spec.dtype)) for spec in specs]
        for specs in (interface.inputs, interface.outputs)
    )
    return [*inputs, *(t.double() if t.is_floating_point() else t for t in outputs)]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
