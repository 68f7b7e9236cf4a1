"""The one place that brings what earlier releases stored up to date. Needs no torch or IREE."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

from stridewise.core.artifact import Manifest
from stridewise.core.targets import GpuTarget, Target
from stridewise.errors import FileFormatError

# The first release did not name its PTX, and wrote that of sm_80 for these.
_ONCE_SM_80 = ("sm_90", "sm_100", "sm_103", "sm_110")
# These kernels were built right: a forward pass, an input gradient, or a weight gradient whose
# filter has more than one tap.
_SOUND = re.compile(r"conv_(dx_)?\d.*|conv_dw_[\dx]+_\d+x\d+(x1)*x(?!1[x_])\d.*")
# Earlier releases keyed a tuning on a digest of its generator's source. These are the digests whose
# schedules still apply. The first release had one for all its generators.
_FIRST_DIGEST = "fb8d967b59dc"
_SCHEDULE_VERSIONS = {
    **dict.fromkeys(("cbaa977d458e", "41b14d5a3c76"), "cpu-1"),
    **dict.fromkeys(("58329124eea6", "8ce0b4d312f5", "3203f509ed01", "534a29322fbd"), "gpu-1"),
    **dict.fromkeys(("da4106d512c1", "f441888c3c5a"), "tensor-cores-1"),
}
SOURCE_DIGESTS = (_FIRST_DIGEST, *_SCHEDULE_VERSIONS)


def schedule_version_of(stored: str, machine: str) -> str:
    """Return the schedule version that the `generator` of a stored tuning's key stands for."""
    if stored == _FIRST_DIGEST:
        return "cpu-1" if machine.startswith("cpu") else "gpu-1"
    return _SCHEDULE_VERSIONS.get(stored, stored)


def upgraded(manifest: Manifest, version: int) -> Manifest:
    """Return the manifest of a bundle of format `version` as today's code expects it.

    Formats 1 and 2 hold no launch plan, only the host program, so IREE's runtime runs them.
    """
    if version >= 3 or not _is_cuda(target := manifest.target):
        return manifest
    ptx = target.ptx or ("sm_80" if target.arch in _ONCE_SM_80 else target.arch)
    return replace(manifest, target=replace(target, ptx=ptx), fault=_wrong_gradient(manifest))


def target_to_rebuild(target: Target, cuda_target: Callable[[str], GpuTarget]) -> Target:
    """Return a stored target as it is defined now: the first release knew no TF32 or wgmma."""
    if not _is_cuda(target):
        return target
    today = cuda_target(target.arch)
    return replace(target, matrix_types=today.matrix_types, ptx=today.ptx)


def _is_cuda(target: Target) -> TypeGuard[GpuTarget]:
    return target.backend == "cuda"


def _wrong_gradient(manifest: Manifest) -> str | None:
    """Name a kernel that release 0.1.0 built wrong for CUDA, if the manifest has one.

    Left to IREE, a pointwise weight gradient is a matmul with a transposed result. IREE stores each
    thread's 2x2 accumulators of an `mma.sync` without transposing them. On AMD's matrix units a
    thread's accumulators lie in one column, so that nothing needs transposing.
    """
    for dispatch in manifest.dispatches:
        is_delegated = (dispatch.schedule or "").startswith("delegated")
        if is_delegated and not _SOUND.fullmatch(dispatch.name):
            return f"{dispatch.name}, a 1x1 weight gradient from an earlier release that is wrong"
    return None


def refusal(subject: str, fault: str, rebuild: str = "OLD.swb") -> FileFormatError:
    """Return the error for a binary that has a `fault` and cannot be rebuilt here."""
    return FileFormatError(
        f"{subject} holds {fault}. Rebuild it where iree-base-compiler is installed: "
        f"stridewise compile {rebuild} --output NEW.swb"
    )
