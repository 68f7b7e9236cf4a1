"""Explains what is wrong with a reorder's offsets. The kernel reports only that something is."""

from collections.abc import Sequence

import torch

from stridewise.passes.signatures.reorder import Shape


def find_fault(
    shape: Shape, batch_offsets: torch.Tensor, offsets: Sequence[torch.Tensor]
) -> str | None:
    """Return a message about the first invalid offset, or None if all are valid."""
    requests = batch_offsets.cpu().long()
    if fault := _fault_in("batch_offsets", requests, shape.ads, "num_ads_in_batch"):
        return fault
    if not offsets:
        return None
    before, after = (tensor.cpu().long() for tensor in offsets)
    size = "the size of cat_ad_indices"
    total = "num_indices_after_broadcast" if shape.broadcast else size
    return (
        _fault_in("cat_ad_offsets", before, shape.values, size)
        or _fault_in("reordered_cat_ad_offsets", after, shape.results, total)
        or _disagreement(shape, requests, before.diff(), after.diff())
    )


def _fault_in(name: str, offsets: torch.Tensor, total: int, meaning: str) -> str | None:
    if offsets[0] != 0:
        return f"{name} must start with 0, got {int(offsets[0])}"
    if falls := (offsets[1:] < offsets[:-1]).nonzero()[:1].flatten().tolist():
        at = falls[0]
        return f"{name} must not fall, but entry {at} is {int(offsets[at])} and the next is less"
    if int(offsets[-1]) != total:
        return f"{name} must end with {meaning} ({total}), got {int(offsets[-1])}"
    return None


def _disagreement(
    shape: Shape, requests: torch.Tensor, before: torch.Tensor, after: torch.Tensor
) -> str | None:
    if not after.numel():
        return None
    request = torch.repeat_interleave(requests.diff())
    first, ads = requests[request], requests.diff()[request]
    table = torch.arange(shape.tables, device="cpu")[:, None]
    if shape.broadcast:
        sources = request * shape.tables + table
    else:
        sources = first * shape.tables + table * ads + torch.arange(shape.ads, device="cpu") - first
    sources = sources.flatten()
    for target in (before[sources] != after).nonzero()[:1].flatten().tolist():
        source = int(sources[target])
        return (
            f"segment {source} of cat_ad_offsets has length {int(before[source])}, but it moves to "
            f"segment {target} of reordered_cat_ad_offsets, which has length {int(after[target])}"
        )
    return None
