"""Checks a caller's tensors against a spec, and copies those that IREE cannot use as they are."""

from typing import Any

import torch

from stridewise.errors import InvalidValueError
from stridewise.passes.signatures.spec import TensorSpec
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype

ALIGNMENT_BYTES = 64


class Parameter:
    """A spec with all that a call needs worked out beforehand."""

    def __init__(self, spec: TensorSpec, label: str) -> None:
        self.spec, self.label = spec, label
        self.shape, self.strides, self.nbytes = spec.shape, spec.strides, spec.nbytes
        self.dtype = torch_dtype(spec.dtype)

    def check(self, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            raise InvalidValueError(f"{self.label} must be a tensor, got {type(value).__name__}")
        if value.shape != self.shape:
            raise InvalidValueError(
                f"{self.label} has shape {tuple(value.shape)}, but the kernel was compiled for "
                f"{self.shape}.{self._shape_hint(value)}"
            )
        if value.dtype != self.dtype:
            raise InvalidValueError(
                f"{self.label} has dtype {dtype_name(value.dtype)}, but the kernel was compiled "
                f"for {self.spec.dtype}"
            )
        if value.is_meta or value.layout != torch.strided:
            raise InvalidValueError(f"{self.label} must be a dense tensor that holds data")
        return value

    def _shape_hint(self, tensor: torch.Tensor) -> str:
        if tensor.shape != self.spec.memory_shape:
            return ""
        order = self.spec.permutation.inverse().axes
        fix = f"{self.spec.name}.permute{order}"
        return f"\nShapes are in torch's order whatever the layout: try {fix}."

    def fits(self, tensor: torch.Tensor, device: torch.device) -> bool:
        """Whether the kernel can use this tensor's memory as it is."""
        strides = tensor.stride()
        placed = strides == self.strides or all(
            size == 1 or given == wanted
            for size, given, wanted in zip(self.shape, strides, self.strides)
        )
        aligned = tensor.data_ptr() % ALIGNMENT_BYTES == 0
        return placed and aligned and tensor.device == device and not tensor.is_neg()

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def conform(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor if self.fits(tensor, device) else self.empty(device).copy_(tensor.detach())


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For dense tensors on one device."""
    return -a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes
