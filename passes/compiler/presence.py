"""The compiler is optional: bundles run without it."""

from stridewise.errors import UnsupportedError


def has_compiler() -> bool:
    try:
        import iree.compiler  # noqa: F401
    except ImportError:
        return False
    return True


def require_compiler(purpose: str = "compiling") -> None:
    if not has_compiler():
        raise UnsupportedError(
            f"{purpose} needs the package iree-base-compiler; without it, only bundles run"
        )
