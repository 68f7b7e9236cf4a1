"""A compiler for PyTorch models, built as MLIR passes on IREE, with a profiler and a dashboard."""

import importlib
from typing import TYPE_CHECKING

# Importing `forks` registers its hook, which has to happen before any fork.
from stridewise import forks  # noqa: F401
from stridewise.errors import CompileError as CompileError
from stridewise.errors import CopyWarning as CopyWarning
from stridewise.errors import DeviceError as DeviceError
from stridewise.errors import FileFormatError as FileFormatError
from stridewise.errors import InvalidValueError as InvalidValueError
from stridewise.errors import OutOfRangeError as OutOfRangeError
from stridewise.errors import PassError as PassError
from stridewise.errors import SimulationError as SimulationError
from stridewise.errors import StridewiseError as StridewiseError
from stridewise.errors import TooLargeError as TooLargeError
from stridewise.errors import UnsupportedError as UnsupportedError
from stridewise.errors import ZeroDivisorError as ZeroDivisorError

# `import x as x` tells type checkers that a name is public.
if TYPE_CHECKING:
    from stridewise import ops as ops
    from stridewise.api import compile as compile
    from stridewise.api import export as export
    from stridewise.api import profile as profile
    from stridewise.api import tune as tune
    from stridewise.core.permutation import Permutation as Permutation
    from stridewise.loading import load as load
    from stridewise.passes.compiler.pipeline import default_passes as default_passes
    from stridewise.passes.frontend.program import Program as Program
    from stridewise.passes.ir.views import Op as Op
    from stridewise.passes.signatures.attention import AttentionSignature as AttentionSignature
    from stridewise.passes.signatures.batch_norm import BatchNormSignature as BatchNormSignature
    from stridewise.passes.signatures.conv import ConvSignature as ConvSignature
    from stridewise.passes.signatures.group_norm import GroupNormSignature as GroupNormSignature
    from stridewise.passes.signatures.layer_norm import LayerNormSignature as LayerNormSignature
    from stridewise.passes.signatures.matmul import MatmulSignature as MatmulSignature
    from stridewise.passes.transforms.base import Pass as Pass
    from stridewise.runtime_bench.devices.device_tensor import DeviceTensor as DeviceTensor
    from stridewise.runtime_bench.profiles.profile import Profile as Profile
    from stridewise.runtime_bench.runtime.kernel import Kernel as Kernel

__version__ = "0.3.0"

# The module of each name that is imported on first use. torch takes seconds to import, and reading
# a profile must work without it.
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
_PUBLIC = sorted(
    ["ops", *_HOME_OF, *(name for name in dir() if name.endswith(("Error", "Warning")))]
)

# Type checkers would take a computed `__all__` for an empty one.
if not TYPE_CHECKING:
    __all__ = _PUBLIC


def __getattr__(name: str) -> object:
    if name == "ops":
        return importlib.import_module("stridewise.ops")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'stridewise' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"stridewise.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(_PUBLIC)
