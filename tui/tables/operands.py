"""The table of a kernel's operands."""

from stridewise.core.dtypes import DTYPES
from stridewise.core.layout import lettered
from stridewise.core.spec import TensorSpec
from stridewise.runtime_bench.profiles import units
from stridewise.tui.cells import dimensions
from stridewise.tui.tables.model import TableSpec, number_column, text_column


def layout_of(operand: TensorSpec) -> str:
    """Return an operand's layout in letters, or a dash if it is unknown or invalid."""
    return (lettered(operand.layout) if _is_sound(operand) else None) or units.UNMEASURED


def _is_sound(operand: TensorSpec) -> bool:
    """Return whether an operand's order is a permutation of its axes. A file's may not be."""
    return sorted(operand.order) == list(range(len(operand.shape)))


def _strides(operand: TensorSpec) -> str | None:
    return dimensions(operand.strides, ",") if _is_sound(operand) else None


def _bytes(operand: TensorSpec) -> int | None:
    return operand.nbytes if operand.dtype in DTYPES else None


OPERAND_TABLE: TableSpec[TensorSpec] = TableSpec(
    [
        text_column("operand", lambda t: t.name),
        text_column("shape", lambda t: dimensions(t.shape)),
        text_column("strides", _strides),
        text_column("permutation", lambda t: dimensions(t.order, ",")),
        text_column("layout", layout_of),
        text_column("dtype", lambda t: t.dtype),
        number_column("size", _bytes, units.size, 8),
    ],
    key=id,
)
