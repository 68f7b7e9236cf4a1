"""Layout-aware convolution kernels for torch, generated as MLIR passes on IREE."""

import importlib
from typing import TYPE_CHECKING

# It has to be listening before any fork.
from stridewise import forks  # noqa: F401
from stridewise.errors import (
    CompileError,
    DeviceError,
    FileFormatError,
    InvalidValueError,
    OutOfRangeError,
    PassError,
    SimulationError,
    StridewiseError,
    TooLargeError,
    UnsupportedError,
    ZeroDivisorError,
)

if TYPE_CHECKING:
    from stridewise import ops
    from stridewise.api import compile, export, profile, tune
    from stridewise.core.permutation import Permutation
    from stridewise.loading import load
    from stridewise.passes.compiler.pipeline import default_passes
    from stridewise.passes.frontend.program import Program
    from stridewise.passes.ir.views import Op
    from stridewise.passes.signatures.attention import AttentionSignature
    from stridewise.passes.signatures.batch_norm import BatchNormSignature
    from stridewise.passes.signatures.conv import ConvSignature
    from stridewise.passes.signatures.group_norm import GroupNormSignature
    from stridewise.passes.signatures.layer_norm import LayerNormSignature
    from stridewise.passes.signatures.matmul import MatmulSignature
    from stridewise.passes.transforms.base import Pass
    from stridewise.runtime_bench.devices.device_tensor import DeviceTensor
    from stridewise.runtime_bench.profiles.profile import Profile
    from stridewise.runtime_bench.runtime.kernel import Kernel

__version__ = "0.1.0"

__all__ = [
    "AttentionSignature",
    "BatchNormSignature",
    "CompileError",
    "ConvSignature",
    "DeviceError",
    "DeviceTensor",
    "FileFormatError",
    "GroupNormSignature",
    "InvalidValueError",
    "Kernel",
    "LayerNormSignature",
    "MatmulSignature",
    "Op",
    "OutOfRangeError",
    "Pass",
    "PassError",
    "Permutation",
    "Profile",
    "Program",
    "SimulationError",
    "StridewiseError",
    "TooLargeError",
    "UnsupportedError",
    "ZeroDivisorError",
    "compile",
    "default_passes",
    "export",
    "load",
    "ops",
    "profile",
    "tune",
]

# torch takes seconds to import, and reading a profile must work without it.
_HOME_OF = {
    "AttentionSignature": "passes.signatures.attention",
    "BatchNormSignature": "passes.signatures.batch_norm",
    "ConvSignature": "passes.signatures.conv",
    "DeviceTensor": "runtime_bench.devices.device_tensor",
    "GroupNormSignature": "passes.signatures.group_norm",
    "Kernel": "runtime_bench.runtime.kernel",
    "LayerNormSignature": "passes.signatures.layer_norm",
    "MatmulSignature": "passes.signatures.matmul",
    "Op": "passes.ir.views",
    "Pass": "passes.transforms.base",
    "Permutation": "core.permutation",
    "Profile": "runtime_bench.profiles.profile",
    "Program": "passes.frontend.program",
    "compile": "api",
    "default_passes": "passes.compiler.pipeline",
    "export": "api",
    "load": "loading",
    "profile": "api",
    "tune": "api",
}


def __getattr__(name: str) -> object:
    if name == "ops":
        return importlib.import_module("stridewise.ops")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'stridewise' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"stridewise.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
