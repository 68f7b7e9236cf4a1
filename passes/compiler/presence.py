"""The compiler is optional: bundles run without it."""

from stridewise.errors import UnsupportedError


def require_compiler(purpose: str = "compiling") -> None:
    try:
        import iree.compiler  # noqa: F401
    except ImportError:
        raise UnsupportedError(
            f"{purpose} needs the package iree-base-compiler; without it, only bundles run"
        ) from None
