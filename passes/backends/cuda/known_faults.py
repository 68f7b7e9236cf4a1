"""Kernels that an earlier release built wrong, and that bundles still hold."""

import re

from stridewise.passes.artifact import Manifest

# A forward pass, an input gradient, or a weight gradient whose filter has more than one tap.
_SOUND = re.compile(r"conv_(dx_)?\d.*|conv_dw_[\dx]+_\d+x\d+(x1)*x(?!1[x_])\d.*")


def known_fault(manifest: Manifest) -> str | None:
    """Why its results would be wrong, if they would.

    Left to IREE, a pointwise weight gradient is a product with a transposed result. IREE stores
    each thread's 2x2 sums of an `mma.sync` without transposing them. On AMD's matrix units a
    thread's sums lie in one column, so that nothing needs transposing.
    """
    for dispatch in manifest.dispatches:
        if (dispatch.schedule or "").startswith("delegated") and not _SOUND.fullmatch(
            dispatch.name
        ):
            return f"{dispatch.name}, a 1x1 weight gradient from an earlier release that is wrong"
    return None
