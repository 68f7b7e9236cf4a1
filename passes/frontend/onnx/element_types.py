"""ONNX's element types."""

import onnx
import torch

from stridewise.core.dtypes import DTYPES, DType
from stridewise.errors import UnsupportedError
from stridewise.passes.signatures.tensors import torch_dtype


def dtype_of(code: int) -> torch.dtype:
    """Return torch's dtype for one of ONNX's, or refuse a type that we do not compile."""
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    name = names.get(code, "undefined").lower()
    name = {"float": "float32", "double": "float64"}.get(name, name)
    if name not in DTYPES:
        raise UnsupportedError(f"the type {name} is not supported")
    return torch_dtype(DType(name))
