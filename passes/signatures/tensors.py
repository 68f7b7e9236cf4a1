"""Converts between torch tensors and our specs, dtypes, bytes and numpy arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import torch

from stridewise.core.dtypes import BF16, BYTE_TYPES, DTYPES, FP8_TYPES, DType, signed
from stridewise.core.permutation import Permutation
from stridewise.core.spec import TensorSpec
from stridewise.errors import InvalidValueError, UnsupportedError
from stridewise.machine import require_memory

_NOT_IN_NUMPY = BF16, *FP8_TYPES


@functools.cache
def dtype_name(dtype: torch.dtype) -> DType:
    """Return our `DType` for a torch dtype."""
    return DType(str(dtype).removeprefix("torch."))


def torch_dtype(name: str) -> torch.dtype:
    """Return the torch dtype with this name."""
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def spec_of(name: str, tensor: torch.Tensor) -> TensorSpec:
    """Return a tensor's shape, dtype and layout as a spec, or raise for an unsupported dtype."""
    dtype = dtype_name(tensor.dtype)
    if dtype not in DTYPES:
        raise UnsupportedError(f"{name!r} has dtype {dtype}, which stridewise does not support")
    return TensorSpec(name, tuple(tensor.shape), dtype, Permutation.of(tensor).axes)


def empty(spec: TensorSpec, device: torch.device | str = "cpu") -> torch.Tensor:
    """Return an uninitialized tensor with the shape, strides and dtype of `spec`."""
    return torch.empty_strided(
        spec.shape, spec.strides, dtype=torch_dtype(spec.dtype), device=device
    )


def random_tensors(specs: Sequence[TensorSpec], seed: int) -> tuple[torch.Tensor, ...]:
    """Return a tensor for each spec, with normally distributed values if it is floating-point.

    Bytes are uniform. Wider integers may be indices, so they take zero, which is always valid.
    """
    require_memory(sum(spec.nbytes for spec in specs), "the arguments")
    generator = torch.Generator().manual_seed(seed)
    tensors = tuple(empty(spec).zero_() for spec in specs)
    for tensor in filter(torch.is_floating_point, tensors):
        tensor.copy_(torch.randn(tensor.shape, generator=generator, dtype=torch.float32))
    for tensor, spec in zip(tensors, specs):
        if spec.dtype in BYTE_TYPES:
            tensor.copy_(torch.randint(256, tensor.shape, generator=generator, dtype=torch.uint8))
    return tensors


def at_least_f32(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor promoted to f32, unless its dtype is already wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_expanded(tensor: torch.Tensor) -> bool:
    """Return whether some axis repeats one element, by having a stride of 0."""
    steps = zip(tensor.shape, tensor.stride())
    return any(isinstance(stride, int) and not stride and size > 1 for size, stride in steps)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's bytes in row-major order, copied unless it is a contiguous CPU tensor."""
    flat = tensor.detach().cpu().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def as_tensor(array: Any) -> torch.Tensor:
    """Return a numpy array as a tensor, sharing its memory where possible.

    torch itself takes neither numpy's bf16, nor a reversed or read-only array.
    """
    if not (array.flags.writeable and min(array.strides, default=0) >= 0):
        array = array.copy()
    if array.dtype.name in _NOT_IN_NUMPY:
        bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
        return bits.view(torch_dtype(array.dtype.name))
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"an array of {array.dtype} cannot be taken: {error}") from None


def as_array(tensor: torch.Tensor) -> Any:
    """Return a CPU tensor as a numpy array that shares its memory, even in bf16."""
    if (dtype := dtype_name(tensor.dtype)) not in _NOT_IN_NUMPY:
        return tensor.numpy()
    return tensor.view(torch_dtype(signed(dtype.bits))).numpy().view(getattr(ml_dtypes, dtype))
