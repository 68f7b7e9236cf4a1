"""A tensor subclass for devices that torch cannot allocate on, such as Vulkan's."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from stridewise.core.spec import TensorSpec
from stridewise.errors import UnsupportedError
from stridewise.passes.signatures.tensors import empty, torch_dtype


class DeviceTensor(torch.Tensor):
    """A tensor whose data is in an IREE device buffer.

    Kernels on the same device use it in place. `cpu()` and torch's ops work on a copy on the host.
    """

    spec: TensorSpec
    buffers: Sequence[Any]
    # The session that made it.
    owner: Any

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, spec: TensorSpec, buffers: Sequence[Any], owner: Any) -> Self:
        dtype = torch_dtype(spec.dtype)
        self = cls._make_wrapper_subclass(cls, spec.shape, spec.strides, dtype=dtype)
        self.spec, self.buffers, self.owner = spec, buffers, owner
        return self

    def cpu(self, *_: Any, **options: Any) -> torch.Tensor:
        """Return a copy in host memory."""
        self.owner.fetch(self, host := empty(self.spec))
        return host

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeviceTensor({self.spec.shape}, {self.spec.dtype}, on {self.owner.uri})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].spec, args[0].buffers, args[0].owner)
        given = dict(zip((each.name for each in op._schema.arguments), args)) | (kwargs or {})
        for argument in op._schema.arguments:
            value = given.get(argument.name)
            # Views are refused too, since a write to a view of the copy would be lost.
            if argument.alias_info and pytree.tree_any_only(cls, lambda _: True, value):
                raise UnsupportedError(
                    f"{op} would change or view a tensor on a device: call cpu() first"
                )
        args, kwargs = pytree.tree_map_only(cls, cls.cpu, (args, kwargs or {}))
        return op(*args, **kwargs)
