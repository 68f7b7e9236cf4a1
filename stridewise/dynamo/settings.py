"""Parses the `options=` of torch.compile, and resolves them to a target and a device.

A graph's *home* is the torch device that its tensors are on.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from stridewise.core.artifact import Options
from stridewise.core.targets import Target
from stridewise.errors import InvalidValueError
from stridewise.runtime_bench.devices import registry
from stridewise.runtime_bench.devices.gpu.torch_gpu import uri_of
from stridewise.runtime_bench.runtime.precision import chosen_options, has_tf32, on_target

_TYPES = {
    "strict": bool,
    "target": str,
    "device": str,
    "winograd": bool,
    "graphs": bool,
    "freeze": bool,
    "fallback_random": bool,
    "tune": float,
    "passes": list,
}


@dataclass(frozen=True)
class BackendSettings:
    """The options of the torch.compile backend, together with torch's TF32 switches."""

    strict: bool = False
    target: str | None = None
    device: str | None = None
    winograd: bool = True
    graphs: bool = False
    # Whether, in inference, parameters and buffers are constants that are packed once.
    freeze: bool = False
    # Whether random ops run in torch, and so draw the numbers that eager draws.
    fallback_random: bool = False
    # The seconds to spend on each graph, tuning the kernels that are not yet tuned.
    tune: float | None = None
    passes: list[Any] | None = field(default=None, hash=False)
    # These are not options, but torch's own TF32 switches as they stand when a graph runs.
    tf32_convs: bool = False
    tf32_matmuls: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Return the settings for `options`, or raise for an unknown name or a wrong type."""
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
            registry.require_clock(options.get("device"), "the option 'tune'")
        # Only code that has imported Inductor's settings can have changed them.
        inductor = sys.modules.get("torch._inductor.config")
        theirs = {"freeze": "freezing", "fallback_random": "fallback_random"}
        defaults = {own: bool(inductor and getattr(inductor, name)) for own, name in theirs.items()}
        return cls(**{**defaults, **options})

    def options_for(self, target: Target) -> Options:
        """Return the compiler's options for `target`."""
        asked = chosen_options(self.winograd, False, self.passes)
        asked = replace(asked, tf32_convs=self.tf32_convs, tf32_matmuls=self.tf32_matmuls)
        return on_target(asked, target)

    def check_for(self, home: torch.device) -> None:
        """Raise for an option that cannot be served, which no fallback should hide."""
        from stridewise.passes.compiler.pipeline import whole_pipeline

        whole_pipeline(self.options_for(target := self.target_for(home)))
        registry.device_name(target, self.device_for(home))

    def is_for_cpu(self, home: torch.device) -> bool:
        """Return whether a graph on `home` is meant for the CPU, without opening any device."""
        named = (each.lower() for each in (self.device, self.target) if each and each != "auto")
        return next(named, home.type).startswith(("cpu", "local-"))

    def may_use_tf32(self, home: torch.device) -> bool:
        """Return whether the target for a graph on `home` supports TF32."""
        return has_tf32(self.target_for(home))

    def target_for(self, home: torch.device) -> Target:
        """Return the target to compile for, given a graph whose tensors are on `home`."""
        return registry.find_target(self.target, self.device_for(home))

    def device_for(self, home: torch.device) -> str | None:
        """Return the device that runs a graph on `home`, or None for the target's default."""
        if self.device or (uri := uri_of(home)) == "cpu":
            return self.device
        asked = (self.target or "auto").lower().partition(":")[0]
        return uri if asked in ("auto", registry.default_target(uri)) else None
