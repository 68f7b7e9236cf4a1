"""What all of Apple's GPUs have. Needs neither torch nor IREE."""

from stridewise.passes.targets import HALVES, GpuTarget

APPLE = GpuTarget("metal", "apple", 32, 32 * 1024, 1024, 16, HALVES, ())
