"""Defines `Signature`, the base class of every op's signature."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from stridewise.core.serialization import to_json
from stridewise.core.spec import TensorSpec
from stridewise.passes.signatures.tensors import random_tensors


class Signature(ABC):
    """One op with static shapes and layouts, which provides a torch module and sample arguments."""

    # Whether IREE needs torch to rewrite the op first, which takes half a second.
    needs_decomposing: ClassVar[bool] = False
    # Whether one binary serves every shape. Such an op has no torch graph.
    shares_binary: ClassVar[bool] = False
    # Whether the op's exported IR suits every target.
    has_portable_ir: ClassVar[bool] = True
    # The mean and standard deviation of the large inputs on which the op is also verified.
    largest_inputs: ClassVar[float] = 10

    @property
    @abstractmethod
    def name(self) -> str:
        """A short description for people. It is not a key: two signatures may share one."""

    @property
    @abstractmethod
    def arguments(self) -> tuple[TensorSpec, ...]:
        """The specs of the op's arguments, in the order of a call."""

    @property
    @abstractmethod
    def results(self) -> tuple[TensorSpec, ...]:
        """The specs of the op's results, in order."""

    @property
    @abstractmethod
    def flops(self) -> int:
        """The number of operations in the textbook algorithm, whichever algorithm is used."""

    @abstractmethod
    def module(self) -> torch.nn.Module:
        """Return a torch module that computes the op from `arguments`, in logical order."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON data, with the kind of op under the key "op"."""

    def _fields_as_json(self, op: str) -> dict[str, Any]:
        return {"op": op, **to_json(self)}

    def baseline(self, *args: torch.Tensor) -> Callable[[], object]:
        """Return a function that runs torch's own kernel on `args`, with all set-up done."""
        forward = self.module().forward
        return lambda: forward(*args)

    def reference(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the results for `args`, computed in float64."""
        results = self.module()(*(arg.double() for arg in args))
        return results if isinstance(results, tuple) else (results,)

    def sample_args(self, seed: int = 0) -> tuple[torch.Tensor, ...]:
        """Return normally distributed arguments, whose values do not depend on the layouts."""
        return random_tensors(self.arguments, seed)
