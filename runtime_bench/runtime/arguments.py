"""Checks a caller's tensors against their specs, and copies those that cannot be used in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from stridewise.core.artifact import Interface
from stridewise.core.spec import TensorSpec
from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype
from stridewise.runtime_bench.devices.host_memory import ALIGNMENT_BYTES

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def require_dense(label: str, value: Any) -> torch.Tensor:
    """Return `value` if it is a strided tensor with data, or raise an error that names `label`."""
    if not isinstance(value, torch.Tensor):
        raise InvalidValueError(f"{label} must be a tensor, got {type(value).__name__}")
    if value.is_meta or value.layout != torch.strided or value.is_nested:
        raise InvalidValueError(f"{label} must be a dense tensor that holds data")
    return value


def is_usable_on(tensor: torch.Tensor, device: torch.device) -> bool:
    """Return whether a kernel on `device` can use a tensor's memory, given the right strides."""
    # A subclass that only wraps its data has no address.
    address = tensor.data_ptr()
    aligned = address % ALIGNMENT_BYTES == 0 and (address > 0 or not tensor.numel())
    return aligned and tensor.device == device and not tensor.is_neg()


def plain_address(value: Any) -> int:
    """Return the address of an ordinary, aligned CPU tensor, or 0 for any other value."""
    is_dense = type(value) in _PLAIN_TYPES and value.is_cpu and value.layout is torch.strided
    address = value.data_ptr() if is_dense and not (value.is_nested or value.is_neg()) else 0
    return 0 if address % ALIGNMENT_BYTES else address


class Parameter:
    """A kernel's input or result: its spec, with all that a call needs computed beforehand."""

    def __init__(self, spec: TensorSpec, label: str) -> None:
        self.spec, self.label = spec, label
        self.shape, self.strides, self.nbytes = spec.shape, spec.strides, spec.nbytes
        self.dtype = torch_dtype(spec.dtype)

    def check(self, value: Any) -> torch.Tensor:
        """Return `value` if it is a tensor of the compiled shape and dtype, and raise otherwise."""
        tensor = require_dense(self.label, value)
        if tensor.shape != self.shape:
            raise InvalidValueError(
                f"{self.label} has shape {tuple(tensor.shape)}, but the kernel was compiled for "
                f"{self.shape}.{self._shape_hint(tensor)}"
            )
        if tensor.dtype != self.dtype:
            raise InvalidValueError(
                f"{self.label} has dtype {dtype_name(tensor.dtype)}, but the kernel was compiled "
                f"for {self.spec.dtype}"
            )
        return tensor

    def _shape_hint(self, tensor: torch.Tensor) -> str:
        if tensor.shape != self.spec.memory_shape:
            return ""
        order = self.spec.permutation.inverse().axes
        fix = f"{self.spec.name}.permute{order}"
        return f"\nShapes are in torch's order whatever the layout: try {fix}."

    def fits(self, tensor: torch.Tensor, device: torch.device) -> bool:
        """Return whether the kernel can use this tensor's memory without a copy."""
        return self.has_layout(tensor) and is_usable_on(tensor, device)

    def is_ready(self, value: Any) -> bool:
        """Return whether a value is a plain CPU tensor that matches the spec exactly.

        This is the fast path's test. A tensor that fails it may still fit.
        """
        return (
            plain_address(value) > 0
            and value.dtype is self.dtype
            and value.shape == self.shape
            and value.stride() == self.strides
        )

    def has_layout(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has the compiled strides, ignoring axes of size 1."""
        strides = tensor.stride()
        return strides == self.strides or all(
            size == 1 or given == wanted
            for size, given, wanted in zip(self.shape, strides, self.strides)
        )

    def empty(self, device: torch.device) -> torch.Tensor:
        """Allocate an uninitialized tensor in the compiled layout."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def conform(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return the tensor if it fits, or else a copy on `device` in the compiled layout."""
        if self.fits(tensor, device):
            return tensor
        if not self.shape and tensor.is_cpu and device.type != "cpu":
            # Fill it, since a copy from the host would synchronize and break a graph capture.
            return self.empty(device).fill_(tensor.item())
        return self.empty(device).copy_(tensor.detach())


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether two dense tensors on the same device share any memory."""
    return -a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes


@dataclass(frozen=True)
class Fitted:
    """A kernel's parameters and arena size, for one value of each of its dynamic sizes."""

    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
    sizes: tuple[int, ...]
    arena_bytes: int

    @classmethod
    def of(cls, interface: Interface, sizes: tuple[int, ...] = (), arena_bytes: int = 0) -> Self:
        """Build the parameters of an interface whose shapes are all static."""
        inputs = [Parameter(spec, f"argument {spec.name!r}") for spec in interface.inputs]
        outputs = [Parameter(spec, f"out ({spec.name})") for spec in interface.outputs]
        return cls(inputs, outputs, sizes, arena_bytes)
