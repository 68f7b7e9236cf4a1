"""An FX graph as Python source, which the cache can hold and which loads without tracing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MethodType, SimpleNamespace
from typing import Any, Self

import torch
from torch import fx

from stridewise.core.dtypes import DType
from stridewise.passes.signatures.tensors import bytes_of, dtype_name, torch_dtype

_MOST_CONSTANT_BYTES = 2**16


class NotStorableError(Exception):
    """A graph holds something that another process could not rebuild, or could not tell apart."""


@dataclass(frozen=True)
class _Constant:
    shape: tuple[int, ...]
    dtype: DType
    device: str
    digits: str

    def tensor(self) -> torch.Tensor:
        flat = torch.frombuffer(bytearray.fromhex(self.digits), dtype=torch_dtype(self.dtype))
        return flat.view(self.shape).to(self.device)


@dataclass(frozen=True)
class Script:
    """The source of a graph's `forward`, and the small tensors that it reads from its module."""

    source: str
    constants: Mapping[str, _Constant]

    @classmethod
    def of(cls, module: fx.GraphModule) -> Self:
        """Return a module's script, or raise `NotStorableError`."""
        code, known, constants = module.graph.python_code("self"), _globals(), {}
        if any(known.get(name) is not value for name, value in code.globals.items()):
            raise NotStorableError("it calls something other than torch's ops")
        for node in module.graph.find_nodes(op="get_attr"):
            value: Any = getattr(module, name := str(node.target), None)
            is_plain = type(value) is torch.Tensor and value.layout == torch.strided
            if not (
                is_plain and value.is_contiguous() and 0 < value.nbytes <= _MOST_CONSTANT_BYTES
            ):
                raise NotStorableError(f"it holds {name}")
            described = tuple(value.shape), dtype_name(value.dtype), str(value.device)
            constants[name] = _Constant(*described, bytes_of(value).hex())
        return cls(code.src, constants)

    @cached_property
    def forward(self) -> Callable[..., Any]:
        """The function, as the module's own `forward` was."""
        exec(self.source, scope := _globals())
        owner = SimpleNamespace(**{name: each.tensor() for name, each in self.constants.items()})
        return MethodType(scope["forward"], owner)


def _globals() -> dict[str, Any]:
    """Return the names that FX gives the code of any graph."""
    return dict(fx.Graph().python_code("self").globals)
