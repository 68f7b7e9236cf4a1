"""Lightweight fake tensors, which have a shape, a layout and a device, but no data.

torch's own fake tensors import Dynamo, as do most of its meta functions, and that takes longer than
a whole warm start. So the metadata that a meta function infers is kept in the cache.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import fx

from stridewise.passes.cache import cache_key, find_piece, keep_piece
from stridewise.passes.frontend.allowed import NotRecorded, failing_in_torch
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype

T = TypeVar("T")


@dataclass(frozen=True)
class TensorMetadata:
    """Everything about a tensor but its data, in a form that the cache can store."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: str
    device: str

    @classmethod
    def of(cls, tensor: torch.Tensor, device: object = None) -> Self:
        """Return the metadata of `tensor`. A `device` replaces the tensor's own."""
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return cls(*layout, dtype_name(tensor.dtype), str(device or tensor.device))

    def on_meta(self) -> torch.Tensor:
        """Return a meta tensor with this shape, dtype, strides and offset."""
        reach = self.offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(self.shape, self.strides))
        storage = torch.empty(reach, dtype=torch_dtype(self.dtype), device="meta")
        return storage.as_strided(self.shape, self.strides, self.offset)


class LightFakeTensor(torch.Tensor):
    """A tensor that holds only metadata. Only a dispatch mode can run an op on one."""

    metadata: TensorMetadata
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, metadata: TensorMetadata) -> "LightFakeTensor":
        layout = metadata.shape, metadata.strides, metadata.offset
        dtype, device = torch_dtype(metadata.dtype), torch.device(metadata.device)
        made = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=device)
        made.metadata = metadata
        # A C++ extension would otherwise read from address 0.
        torch._C._set_throw_on_mutable_data_ptr(made)
        return made

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


class FakeOps:
    """Runs ops on fake tensors, and gives each result the layout that eager would give it."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[TensorMetadata, ...]] = {}
        self._settings = torch.__version__, str(torch.get_default_dtype())

    def __call__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        described = fx.node.map_aggregate((args, kwargs), lambda v: getattr(v, "metadata", v))
        call = repr((op, described))
        if op.is_view:
            metadata = _inferred(op, args, kwargs)
        elif not (metadata := self._known.get(call, ())):
            key = cache_key(call.encode(), self._settings)
            if not (metadata := find_piece(key, tuple[TensorMetadata, ...]) or ()):
                keep_piece(key, metadata := _inferred(op, args, kwargs))
            self._known[call] = metadata
        results = tuple(map(LightFakeTensor, metadata))
        return results[0] if [str(r.type) for r in op._schema.returns] == ["Tensor"] else results


def _inferred(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[TensorMetadata, ...]:
    """Return the metadata of an op's results, by running it on meta tensors."""
    devices = [kwargs["device"]] if kwargs.get("device") else []

    def on_meta(value: Any) -> Any:
        if not isinstance(value, LightFakeTensor):
            return value
        # As in torch, a 0-d CPU tensor does not decide the result's device.
        devices.extend([value.device] * bool(value.dim() or not value.is_cpu))
        return value.metadata.on_meta()

    operands, options = fx.node.map_aggregate((args, kwargs), on_meta)
    if any(argument.name == "device" for argument in op._schema.arguments):
        options = {**options, "device": "meta"}
    with failing_in_torch():
        result = op(*operands, **options)
    if op is torch.ops.aten.convolution.default and result.dim() > 3:
        with failing_in_torch():
            backend = torch._C._select_conv_backend(*args)
        order = torch._C._conv_determine_backend_memory_format(args[0], args[1], backend)
        result = torch.empty(result.shape, dtype=result.dtype, device="meta", memory_format=order)
    results = result if isinstance(result, tuple | list) else [result]
    if not all(isinstance(each, torch.Tensor) for each in results):
        raise NotRecorded(f"{op} gives something other than tensors")
    return tuple(TensorMetadata.of(each, next(iter(devices), "cpu")) for each in results)


def untraced(function: Callable[[], T]) -> T:
    """Call a function on real tensors during a trace, in a thread that no tracer watches."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
