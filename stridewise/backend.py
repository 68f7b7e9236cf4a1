"""The public names of the backend behind `torch.compile(model, backend="stridewise")`."""

from stridewise.dynamo.entry import compile_graph
from stridewise.dynamo.recording import KernelCall, recorded_calls
from stridewise.errors import FallbackWarning

__all__ = ["FallbackWarning", "KernelCall", "compile_graph", "recorded_calls"]
