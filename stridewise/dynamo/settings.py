"""The `options=` of torch.compile."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from stridewise.core.artifact import Options
from stridewise.core.targets import Target
from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.devices.gpu.torch_gpu import uri_of
from stridewise.runtime_bench.devices.registry import (
    default_target,
    device_name,
    find_target,
    require_clock,
)
from stridewise.runtime_bench.runtime.precision import chosen_options, has_tf32, on_target

_TYPES = {
    "strict": bool,
    "target": str,
    "device": str,
    "winograd": bool,
    "graphs": bool,
    "tune": float,
    "passes": list,
}


@dataclass(frozen=True)
class BackendSettings:
    strict: bool = False
    target: str | None = None
    device: str | None = None
    winograd: bool = True
    graphs: bool = False
    # Seconds for each graph, to tune the kernels that have not been.
    tune: float | None = None
    passes: list[Any] | None = None
    # Not options: torch's own switches, as they stand when a graph runs.
    tf32_convs: bool = False
    tf32_matmuls: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        for name, value in options.items():
            if name not in _TYPES:
                raise InvalidValueError(
                    f"unknown option {name!r}: the options are {', '.join(_TYPES)}"
                )
            given = {int: float, tuple: list}.get(type(value), lambda same: same)(value)
            if not isinstance(given, _TYPES[name]) and value is not getattr(cls, name):
                raise InvalidValueError(
                    f"option {name!r} must be a {_TYPES[name].__name__}, got {value!r}"
                )
        if options.get("tune"):
            require_clock(options.get("device"), "the option 'tune'")
        return cls(**options)

    def options_for(self, target: Target) -> Options:
        asked = chosen_options(self.winograd, False, self.passes)
        return on_target(
            replace(asked, tf32_convs=self.tf32_convs, tf32_matmuls=self.tf32_matmuls), target
        )

    def check_for(self, home: torch.device) -> None:
        """Raise for an option that cannot be served, which no fallback should hide."""
        from stridewise.passes.compiler.pipeline import whole_pipeline

        whole_pipeline(self.options_for(target := self.target_for(home)))
        device_name(target, self.device_for(home))

    def may_use_tf32(self, home: torch.device) -> bool:
        return has_tf32(self.target_for(home))

    def target_for(self, home: torch.device) -> Target:
        return find_target(self.target, self.device_for(home))

    def device_for(self, home: torch.device) -> str | None:
        """The device that runs a graph whose tensors are on `home`; None for the target's own."""
        if self.device or (uri := uri_of(home)) == "cpu":
            return self.device
        asked = (self.target or "auto").lower().partition(":")[0]
        return uri if asked in ("auto", default_target(uri)) else None
