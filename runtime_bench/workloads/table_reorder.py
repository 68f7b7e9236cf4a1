"""The columns of a ragged reorder in a shape table."""

from stridewise.passes.signatures.reorder import ReorderSignature
from stridewise.runtime_bench.workloads import table_conv
from stridewise.runtime_bench.workloads.table_row import InputRow

# Each column maps to its aliases. `batch` and `dtype` are shared with convolutions.
COLUMNS: dict[str, tuple[str, ...]] = {
    "tables": ("table size", "num tables"),
    "ads": ("ads size", "num ads"),
    "length": (),
    "broadcast": ("broadcast indices", "broadcast lengths"),
}
OPS = tuple(
    stem + part
    for stem in ("reorder", "raggedreorder", "reorderbatchedad")
    for part in ("", "indices", "lengths")
)

_DTYPES = {
    **table_conv.DTYPES,
    **dict.fromkeys(("int32", "i32", "int"), "int32"),
    **dict.fromkeys(("int64", "i64", "long"), "int64"),
}
_DTYPES |= {f"torch{name}": dtype for name, dtype in _DTYPES.items() if name == dtype}


def parse_reorder(op: str, row: InputRow) -> tuple[ReorderSignature, ...]:
    """Parse a row into a ragged reorder, of indices unless the op's name ends in `lengths`."""
    sizes = (row.integer("batch", 1), row.integer("tables"), row.integer("ads"))
    length = None if op.endswith("lengths") else row.integer("length")
    dtype = row.choice("dtype", _DTYPES, "int32")
    return (ReorderSignature(*sizes, length, row.boolean("broadcast"), dtype),)
