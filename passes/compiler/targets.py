"""Target strings, and the iree-compile flags for what they resolve to."""

from stridewise.errors import InvalidValueError
from stridewise.passes.compiler.cpu_targets import cpu_flags, cpu_target
from stridewise.passes.compiler.gpu_flags import gpu_flags
from stridewise.passes.gpu_targets import named_gpu_target
from stridewise.passes.targets import CpuTarget, GpuTarget, Target

_COMMON_FLAGS = (
    "--iree-input-type=torch",
    # Otherwise 64-bit types are narrowed, and the call then fails on its own arguments.
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    # Frozen weights are packed at load: evaluating at compile time rejects our kernels.
    "--iree-opt-const-eval=false",
    # A frozen bf16 tensor that is inlined into a kernel fails to compile for the CPU.
    "--iree-flow-inline-constants-max-byte-length=0",
    # Otherwise tensors in one buffer share a binding, at offsets that our SPIR-V cannot take.
    "--iree-scheduling-optimize-bindings=false",
    # Packing that grows the data would silently stay inside the call.
    "--iree-opt-const-expr-max-size-increase-threshold=1073741824",
)


def resolve_target(name: str, present: GpuTarget | None = None) -> Target:
    """`present` describes the GPU of this machine that `name` may mean, if there is one."""
    backend, _, architecture = name.lower().partition(":")
    if backend == "cpu":
        return cpu_target(architecture or None)
    if backend == "auto" and not architecture:
        return present or cpu_target(None)
    if present and present.backend == backend and architecture in ("", present.arch):
        return present
    if backend in ("cuda", "rocm", "vulkan", "metal"):
        return named_gpu_target(backend, architecture or None)
    raise InvalidValueError(
        f"unknown target {name!r}: use cpu, cpu:<llvm cpu name>, cuda[:sm_NN], rocm:<gfx>, "
        "vulkan[:arch], metal or auto"
    )


def compiler_flags(target: Target) -> list[str]:
    own = cpu_flags(target) if isinstance(target, CpuTarget) else gpu_flags(target)
    return [*_COMMON_FLAGS, *own]
