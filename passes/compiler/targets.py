"""Target strings, and the iree-compile flags for what they resolve to."""

from stridewise.errors import InvalidValueError
from stridewise.passes.compiler.cpu_targets import cpu_flags, cpu_target
from stridewise.passes.targets import Target

_COMMON_FLAGS = (
    "--iree-input-type=torch",
    # Otherwise 64-bit types are narrowed, and the call then fails on its own arguments.
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    # Frozen weights are packed at load: evaluating at compile time rejects our kernels.
    "--iree-opt-const-eval=false",
    # Packing that grows the data would silently stay inside the call.
    "--iree-opt-const-expr-max-size-increase-threshold=1073741824",
)


def resolve_target(name: str) -> Target:
    backend, _, architecture = name.lower().partition(":")
    if backend == "cpu":
        return cpu_target(architecture or None)
    raise InvalidValueError(f"unknown target {name!r}: use cpu or cpu:<llvm cpu name>")


def compiler_flags(target: Target) -> list[str]:
    return [*_COMMON_FLAGS, *cpu_flags(target)]
