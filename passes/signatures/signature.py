"""What every signature offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from stridewise.core.serialization import to_json
from stridewise.core.spec import TensorSpec
from stridewise.passes.signatures.tensors import random_tensors


class Signature(ABC):
    """One op with fixed shapes and layouts: a small module with sample arguments."""

    # Whether IREE needs torch to rewrite the op first, which takes half a second.
    needs_decomposing: ClassVar[bool] = False
    # Whether one binary serves every shape. Such an op has no torch graph.
    shares_binary: ClassVar[bool] = False
    # Whether the IR that is compiled for it suits every target.
    has_portable_ir: ClassVar[bool] = True
    # The mean and the spread of the large inputs that it is also verified on.
    largest_inputs: ClassVar[float] = 10

    @property
    @abstractmethod
    def name(self) -> str:
        """A short description for people. It is not a key: two signatures may share one."""

    @property
    @abstractmethod
    def arguments(self) -> tuple[TensorSpec, ...]: ...

    @property
    @abstractmethod
    def results(self) -> tuple[TensorSpec, ...]: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """Operations in the textbook algorithm, whichever one computes it."""

    @abstractmethod
    def module(self) -> torch.nn.Module:
        """The op in torch, taking `arguments` in logical order."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """The fields, with the kind of op under "op"."""

    def _fields_as_json(self, op: str) -> dict[str, Any]:
        return {"op": op, **to_json(self)}

    def baseline(self, *args: torch.Tensor) -> Callable[[], object]:
        """torch's own kernel bound to these arguments, with all set-up done beforehand."""
        forward = self.module().forward
        return lambda: forward(*args)

    def reference(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The results in float64."""
        results = self.module()(*(arg.double() for arg in args))
        return results if isinstance(results, tuple) else (results,)

    def sample_args(self, seed: int = 0) -> tuple[torch.Tensor, ...]:
        """Normal random arguments. Layouts change their strides, never their values."""
        return random_tensors(self.arguments, seed)
