"""The Metal target, with the limits that all Apple GPUs meet. It needs neither torch nor IREE."""

from stridewise.core.dtypes import HALF_TYPES
from stridewise.core.targets import GpuTarget

APPLE = GpuTarget("metal", "apple", 32, 32 * 1024, 1024, 16, HALF_TYPES, ())
