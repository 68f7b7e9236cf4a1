"""What a target cannot do, said before IREE fails on it or computes it wrongly."""

from stridewise.errors import UnsupportedError
from stridewise.passes.artifact import Interface
from stridewise.passes.targets import GpuTarget, Target

# SPIR-V kernels compute their addresses in 32 bits.
_LARGEST_SPIRV_BYTES = 2**31
_LOWERED_WRONGLY = {
    "aten._embedding_bag": "ignores the weights of samples",
    "aten.logcumsumexp": "overflows",
    "aten._logcumsumexp": "overflows",
}


def check_supported(interface: Interface, target: Target) -> None:
    if not isinstance(target, GpuTarget):
        return
    for spec in (*interface.inputs, *interface.outputs):
        if spec.dtype in _absent_types(target):
            raise UnsupportedError(
                f"{spec.name!r} is {spec.dtype}, which {target.name} does not support"
            )
        if target.backend in ("vulkan", "metal") and spec.nbytes > _LARGEST_SPIRV_BYTES:
            raise UnsupportedError(
                f"{spec.name!r} takes {spec.nbytes / 2**30:,.1f} GiB, and a kernel for "
                f"{target.name} can address 2 GiB: use a smaller batch"
            )


def check_ops(listing: str) -> None:
    """`listing` is the IR that is left to IREE."""
    for op, fault in _LOWERED_WRONGLY.items():
        if f"torch.{op}" in listing:
            raise UnsupportedError(f"IREE's {op} {fault}")


def _absent_types(target: GpuTarget) -> set[str]:
    absent = {"float16", "bfloat16"} - set(target.half_types)
    if target.backend == "metal":
        absent.add("float64")
    if target.backend == "vulkan":
        needs = {"float64": "fp64", "int64": "int64"}
        absent |= {dtype for dtype, feature in needs.items() if feature not in target.features}
    return absent
