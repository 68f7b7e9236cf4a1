"""Checks for IREE's compiler, which is optional: bundles run without it."""

from stridewise.errors import UnsupportedError


def has_compiler() -> bool:
    """Return whether IREE's compiler can be imported."""
    try:
        import iree.compiler  # noqa: F401
    except ImportError:
        return False
    return True


def require_compiler(purpose: str = "compiling") -> None:
    """Raise an error that names `purpose` if IREE's compiler is not installed."""
    if not has_compiler():
        raise UnsupportedError(
            f"{purpose} needs the package iree-base-compiler; without it, only bundles run"
        )
