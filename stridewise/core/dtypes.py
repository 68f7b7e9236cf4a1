"""Element types. All that the compiler and the runtime know of a dtype is here."""

from typing import Any, Self

# The kind (as numpy spells it), the bits, and the number of torch's `ScalarType`.
_FACTS = {
    "bool": ("b", 8, 11),
    "uint8": ("u", 8, 0),
    "int8": ("i", 8, 1),
    "int16": ("i", 16, 2),
    "int32": ("i", 32, 3),
    "int64": ("i", 64, 4),
    "float16": ("f", 16, 5),
    "bfloat16": ("bf", 16, 15),
    "float32": ("f", 32, 6),
    "float64": ("f", 64, 7),
    "float8_e4m3fn": ("e4m3", 8, 24),
    "float8_e5m2": ("e5m2", 8, 23),
}


class DType(str):
    """A dtype. It is torch's name for it, such as "float32", and compares and is stored as that.

    A profile may name one that we do not compile, for an op that ran in torch. That has no `bits`.
    """

    def __init__(self, name: str) -> None:
        self.kind, self.bits, self.torch_number = _FACTS.get(name, ("", 0, -1))
        self.is_float = self.kind in ("f", "bf", "e4m3", "e5m2")
        # Such a type is only stored. Arithmetic on it is done in f32.
        self.is_narrow_float = self.is_float and self.bits < 32

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the dtype of this name, as read from a file."""
        return cls(text)

    @property
    def short(self) -> str:
        """The name that MLIR and Triton use, such as `f32`, `bf16` or `i64`."""
        if self in FP8_TYPES:
            return self.kind
        return f"{self.kind}{self.bits}" if self.kind not in ("", "b") else str(self)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.bits // 8

    def nbytes(self, elements: int) -> int:
        """Return the bytes that so many elements take in memory."""
        return (elements * self.bits + 7) // 8

    @property
    def widened(self) -> "DType":
        """The type in which arithmetic on it is done."""
        return F32 if self.is_narrow_float else self

    @property
    def accumulator(self) -> "DType":
        """The type of the accumulator for a sum of such elements."""
        return self.widened if self.is_float or self.bits == 64 else I32

    @property
    def limits(self) -> tuple[Any, Any]:
        """Its lowest and its highest value."""
        if self.is_float:
            return -float("inf"), float("inf")
        count = 2 if self == BOOL else 2**self.bits
        return (-count // 2, count // 2 - 1) if self.kind == "i" else (0, count - 1)


BOOL, U8, I8, I16, I32, I64, F16, BF16, F32, F64, E4M3, E5M2 = DTYPES = tuple(map(DType, _FACTS))
HALF_TYPES = F16, BF16
BYTE_TYPES, FP8_TYPES = (U8, I8), (E4M3, E5M2)
# The types that the GEMM, attention and pooling kernels take.
KERNEL_FLOATS = F32, F16, BF16


def signed(bits: int) -> DType:
    """Return the signed integer type of this width."""
    return DType(f"int{bits}")
