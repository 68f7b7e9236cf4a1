"""Checks a caller's tensors against their specs, and copies those that cannot be used in place."""

import math
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from stridewise.core.aliasing import Footprint, crowded, shared_update
from stridewise.core.artifact import Interface
from stridewise.core.spec import TensorSpec
from stridewise.errors import CopyWarning, InvalidValueError
from stridewise.passes.signatures.tensors import dtype_name, is_expanded, torch_dtype
from stridewise.runtime_bench.devices.device_tensor import DeviceTensor
from stridewise.runtime_bench.devices.host_memory import ALIGNMENT_BYTES

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_LARGE_BYTES, _HOST = 2**20, torch.device("cpu")
# These are the C++ checks and the allocator that Inductor's wrappers use.
guards: Any = torch._C._dynamo.guards


def require_dense(label: str, value: Any) -> torch.Tensor:
    """Return `value` if it is a strided tensor with data, or raise an error that names `label`."""
    if not isinstance(value, torch.Tensor):
        raise InvalidValueError(f"{label} must be a tensor, got {type(value).__name__}")
    if value.is_meta or value.layout != torch.strided or value.is_nested:
        raise InvalidValueError(f"{label} must be a dense tensor that holds data")
    return value


def is_usable_on(
    tensor: torch.Tensor, device: torch.device, alignment: int = ALIGNMENT_BYTES
) -> bool:
    """Return whether a kernel on `device` can use a tensor's memory, given the right strides."""
    # A subclass that only wraps its data has no address.
    address = tensor.data_ptr()
    aligned = address % alignment == 0 and (address > 0 or not tensor.numel())
    return aligned and tensor.device == device and not tensor.is_neg()


def plain_address(value: Any, alignment: int = ALIGNMENT_BYTES) -> int:
    """Return the address of an ordinary, aligned CPU tensor, or 0 for any other value."""
    is_dense = type(value) in _PLAIN_TYPES and value.is_cpu and value.layout is torch.strided
    address = value.data_ptr() if is_dense and not (value.is_nested or value.is_neg()) else 0
    return 0 if address % alignment else address


class Parameter:
    """A kernel's input or result: its spec, with all that a call needs computed beforehand."""

    def __init__(self, spec: TensorSpec, label: str, alignment: int) -> None:
        self.spec, self.label, self.alignment = spec, label, alignment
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
        return self.has_layout(tensor) and is_usable_on(tensor, device, self.alignment)

    def is_ready(self, value: Any) -> bool:
        """Return whether a value is a plain CPU tensor that matches the spec exactly.

        This is the fast path's test. A tensor that fails it may still fit.
        """
        return (
            plain_address(value, self.alignment) > 0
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
        if device == _HOST:
            return guards._empty_strided_cpu(self.shape, self.strides, self.dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def why_copied(self, tensor: torch.Tensor, device: torch.device) -> str | None:
        """Return why each call has to copy this tensor, with the cure, or None if none does."""
        if self.fits(tensor, device):
            return None
        if tensor.device != device:
            return f"it is on {tensor.device}, and the kernel takes {device}: move it there once"
        if not self.has_layout(tensor):
            return (
                f"its strides are {tensor.stride()}, and the kernel takes {self.strides}: store it "
                "so, or compile on a dense example in its own layout"
            )
        return f"it is no plain tensor aligned to {self.alignment} bytes: clone it once"

    def conform(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return the tensor if it fits, or else a copy on `device` in the compiled layout."""
        # A model passes hundreds of weights in each call, so the usual case calls nothing more.
        if type(tensor) in _PLAIN_TYPES and tensor.stride() == self.strides and not tensor.is_neg():
            address = tensor.data_ptr()
            if address and not address % self.alignment and tensor.device == device:
                return tensor
        if self.fits(tensor, device):
            return tensor
        if not self.shape and tensor.is_cpu and device.type != "cpu":
            # Fill it, since a copy from the host would synchronize and break a graph capture.
            return self.empty(device).fill_(tensor.item())
        return self.empty(device).copy_(tensor.detach())


class Familiar:
    """Recognizes, in one call to C++, tensors like those that a kernel last took without a copy.

    A training step or an optimizer passes hundreds.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], alignment: int) -> None:
        like = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._are_alike, self._alignment = like.check, alignment
        self._nbytes = [tensor.nbytes for tensor in tensors]

    def recognizes(self, tensors: Sequence[torch.Tensor], must_be_apart: bool) -> bool:
        """Return whether they have the same types, layouts and device, and are aligned too."""
        if not self._are_alike(*tensors):
            return False
        starts = list(map(torch.Tensor.data_ptr, tensors))
        if not all(starts) or math.gcd(*starts) % self._alignment:
            return False
        if not must_be_apart:
            return True
        ends = sorted(map(operator.add, starts, self._nbytes))
        return all(map(operator.le, ends, sorted(starts)[1:]))


def warn_of_copies(
    parameters: Sequence[Parameter], given: Sequence[torch.Tensor], device: torch.device
) -> bool:
    """Warn of the first large argument that has to be copied, and return whether there is one."""
    for parameter, tensor in zip(parameters, given):
        if parameter.nbytes >= _LARGE_BYTES and (why := parameter.why_copied(tensor, device)):
            size = f"{parameter.nbytes / 2**20:,.1f} MiB"
            message = f"{parameter.label} ({size}) is copied in each call, because {why}"
            warnings.warn(message, CopyWarning, stacklevel=4)
            return True
    return False


def check_updated(interface: Interface, given: Sequence[torch.Tensor]) -> None:
    """Raise unless each tensor that a call updates in place has its memory to itself.

    The program was traced on separate tensors, and eager's result would depend on their overlap.
    """
    updated = set(interface.updated)
    for at in (at for at in updated if not given[at].is_contiguous() and is_expanded(given[at])):
        name = interface.inputs[at].name
        raise InvalidValueError(f"argument {name!r} is expanded, so it cannot be updated in place")
    starts = [id(t.buffers) if type(t) is DeviceTensor else t.data_ptr() for t in given]
    for a, b in crowded(starts, list(map(_reach, given))):
        is_wrapped = type(given[a]) is DeviceTensor
        if updated & {a, b} and (
            is_wrapped or Footprint.of(given[a]).overlaps(Footprint.of(given[b]))
        ):
            raise shared_update(interface, a, b)


def _reach(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if type(tensor) is DeviceTensor:
        return 1
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride()))) * tensor.itemsize


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether two dense tensors on the same device share any memory."""
    return -a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes


@dataclass
class Fitted:
    """A kernel's parameters and arena size, for one value of each of its dynamic sizes."""

    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
    sizes: tuple[int, ...]
    arena_bytes: int
    familiar: Familiar | None = None

    @classmethod
    def of(
        cls, alignment: int, interface: Interface, sizes: tuple[int, ...] = (), arena_bytes: int = 0
    ) -> Self:
        """Build the parameters of an interface whose shapes are all static."""
        inputs = [
            Parameter(spec, f"argument {spec.name!r}", alignment) for spec in interface.inputs
        ]
        outputs = [Parameter(spec, f"out ({spec.name})", alignment) for spec in interface.outputs]
        return cls(inputs, outputs, sizes, arena_bytes)
