"""ONNX's element types."""

import onnx
import torch

from stridewise.core.dtypes import DTYPES, E4M3, FP8_TYPES, DType
from stridewise.errors import UnsupportedError
from stridewise.passes.signatures.tensors import dtype_name, torch_dtype


def dtype_of(code: int) -> torch.dtype:
    """Return torch's dtype for one of ONNX's, or refuse a type that we do not compile."""
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    name = names.get(code, "undefined").lower()
    name = {"float": "float32", "double": "float64"}.get(name, name.replace("float8e", "float8_e"))
    if name not in DTYPES:
        raise UnsupportedError(f"the type {name} is not supported")
    return torch_dtype(DType(name))


def cast(x: torch.Tensor, dtype: torch.dtype, saturate: int) -> torch.Tensor:
    """Convert a tensor. Beyond fp8's range it gives the largest number if it is to `saturate`."""
    if dtype_name(dtype) not in FP8_TYPES:
        return x.to(dtype)
    x, most = x.float(), torch.finfo(dtype).max
    if saturate:
        return x.clamp(-most, most).to(dtype)
    # This type has no infinity, and torch saturates it. Above 464 it would round past 448.
    return (torch.where(x.abs() > 464, torch.nan, x) if dtype_name(dtype) == E4M3 else x).to(dtype)
