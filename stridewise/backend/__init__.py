"""The backend of `torch.compile(model, backend="stridewise")`."""

from stridewise.backend.entry import compile_graph
from stridewise.backend.recording import KernelCall, recorded_calls
from stridewise.errors import FallbackWarning

__all__ = ["FallbackWarning", "KernelCall", "compile_graph", "recorded_calls"]
